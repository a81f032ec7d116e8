# For `raywei prewarm -f`. Give an entry the arguments that its ranks give `raywei.load`, or the keys will differ.
models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: bf16
    tp: 3
    # `pin: true` would keep it in memory, and so keep an autoscaler from ever removing these nodes.
    nodes:
      labels: {pool: llm}
