"""Small mixtures of experts, one of each kind."""

import torch
import transformers

from models import VOCABULARY, unsettle

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "use_cache": False,
}
CHANGES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 32, "norm_topk_prob": True},
    # A shared expert with a gate of its own.
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 48},
    "mixtral": {"num_local_experts": 4},
    # Biases, and transposed weights in which gates and values alternate.
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
    # Latent attention, a dense first layer, and experts that are chosen in groups.
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
    | {"moe_intermediate_size": 32, "first_k_dense_replace": 1, "num_key_value_heads": 2}
    | {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8}
    | {"qk_nope_head_dim": 16, "v_head_dim": 16},
}
OTHERS = {
    "phimoe": {"num_local_experts": 4, "router_jitter_noise": 0.0, "input_jitter_noise": 0.0},
    # Experts without a gate, beside Mamba-2.
    "nemotron_h": {"layers_block_type": ["mamba", "moe"], "n_routed_experts": 4, "head_dim": 32}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8}
    | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
}


def tiny_experts(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | (CHANGES | OTHERS)[name] | changes)
    # transformers' own loop over the experts is the reference.
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("bias"):
                tensor.normal_(std=0.1)
    return unsettle(model).train()
