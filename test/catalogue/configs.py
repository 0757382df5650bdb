"""The config that stands for a model type, before it is shrunk."""

import copy
import re

import transformers
from memopt.data.tasks import Task
from memopt.models import shrinking

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_BERT = {"model_type": "bert"}
# What checkpoints set, where a type's defaults give no model that trains.
SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    "emu3": {"vocabulary_map": {"<image>": 127}},
    "encoder-decoder": {
        "encoder": _BERT,
        "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True},
    },
    "esm": {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"},
    **{kind: {"head_dim": 128} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"languages": ["de_DE", "en_XX"], "default_language": "en_XX"},
}
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 16, "compress_ratio": 4}
SETTINGS["qwen4_exp_text"] = {f"indexer_{name}": value for name, value in _INDEXER.items()}
SETTINGS["qwen4_exp"] = {"text_config": SETTINGS["qwen4_exp_text"]}
_SMALL_IMAGE = 64
_WINDOWS = re.compile(r"window_size|masked_unit_size")
_NOISE = re.compile(r"drop(?!.*(tokens|mode))|jitter|noise")


def make_default(entry):
    settings = copy.deepcopy(SETTINGS.get(entry.kind, {}))
    config = transformers.AutoConfig.for_model(entry.kind, **settings)
    # Otherwise, a distilled model would be given its class with two heads.
    config.architectures = []
    for part in shrinking.list_parts(config):
        fields = vars(part)
        fields |= {n: 0.0 for n, x in fields.items() if type(x) is float and _NOISE.search(n)}
    # An encoder is causal only if its checkpoint says so.
    for switch in ("is_decoder", "causal"):
        if entry.task == Task.CAUSAL_LM and hasattr(config, switch):
            setattr(config, switch, True)
    # In a large image, rounding moves some value over a kink. Windows need their own size.
    if entry.task == Task.IMAGES and not _WINDOWS.search(config.to_json_string(use_diff=False)):
        vision = getattr(config, "vision_config", config)
        is_pair = isinstance(getattr(vision, "image_size", None), list | tuple)
        vision.image_size = [_SMALL_IMAGE] * 2 if is_pair else _SMALL_IMAGE
    return config
