# A Ray Serve LLM application that loads through raywei. Each replica needs a GPU.
#
#     raywei prewarm --serve-config examples/serve.yaml
#     serve run examples/serve.yaml
applications:
  - name: chat
    import_path: ray.serve.llm:build_openai_app
    args:
      llm_configs:
        - model_loading_config:
            model_id: HuggingFaceTB/SmolLM2-135M-Instruct
          engine_kwargs:
            load_format: raywei
          # Only `raywei rollout` needs this class.
          server_cls: raywei.integrations.vllm.server.LLMServer
