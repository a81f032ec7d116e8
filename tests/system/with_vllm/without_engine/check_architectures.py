"""Reloads of models whose loaders differ from Qwen3's: other names, fused checkpoints, sinks, state spaces."""

import pytest
import torch
import transformers

from tests.system.with_vllm.without_engine.check_reloads import digest_of
from tests.system.with_vllm.without_engine.loading import Serving, by_default

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 100}
DENSE = SIZES | {"intermediate_size": 256, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
MOE = DENSE | {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
MLA = {"kv_lora_rank": 512, "q_lora_rank": 64, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"}
LINEAR_ATTENTION = {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
CONFIGS = {
    "bert": DENSE,
    "bloom": {"hidden_size": 128, "n_head": 2, "vocab_size": 100},
    "deepseek_v3": MOE | MLA | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "gemma3_text": DENSE | {"head_dim": 64},
    "glm4_moe": MOE | {"head_dim": 64, "n_routed_experts": 4},
    "gpt_neox": DENSE,
    "gpt_oss": DENSE | {"head_dim": 64, "num_local_experts": 4},
    "mamba2": {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "vocab_size": 100,
        "num_heads": 4,
        "head_dim": 32,
        "n_groups": 1,
    },
    "mixtral": DENSE | {"num_local_experts": 4},
    "opt": DENSE | {"ffn_dim": 256, "word_embed_proj_dim": 128},
    "phi3": DENSE,
    "qwen3_next": MOE | LINEAR_ATTENTION | {"head_dim": 64, "num_experts": 4, "shared_expert_intermediate_size": 64},
}


def save(kind, folder, seed):
    torch.manual_seed(seed)
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind]))
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(folder)
    return {"model": folder, "skip_tokenizer_init": True, "dtype": "bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_reload_gives_the_default_loaders_weights_and_a_starts_artifact(kind, tmp_path, root):
    old, new = (save(kind, tmp_path / str(seed), seed) for seed in (0, 1))
    late, served = Serving(old, {"root": str(tmp_path / "late"), "raywei_weights": new["model"]}), Serving(old)
    served.reload(new["model"])
    assert (served.how[0], served.weights) == ("local_production", by_default(new).weights), served.report.reason
    assert digest_of(served, root) == digest_of(late, tmp_path / "late")
