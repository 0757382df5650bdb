"""Tiny vision-language checkpoints, with processors and templates of their families' kinds."""

import json

import tokenizers
import torch
import transformers

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 272}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 256}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
SPECIAL = ["<pad>", "<s>", "<end>", "<image>", "<open>", "<close>", "<video>"]
SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
IMAGE, OPEN, CLOSE, VIDEO = range(259, 263)
TEMPLATE = (
    "START{% for m in messages %}{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<end>{% endfor %}{{ 'assistant\\n' if add_generation_prompt else '' }}"
)
SQUARE = {"size": {"height": 16, "width": 16}}


def make_tokenizer():
    """Of bytes, and of two newlines as one token, which may then reach into an image's text."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters[letters.index("ÿ")] = "ĊĊ"
    own = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, [("Ċ", "Ċ")])
    )
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens(SPECIAL)
    own.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 257)]
    )
    names = {"image_token": "<image>", "video_token": "<video>"}
    names |= dict.fromkeys(("boi_token", "boa_token"), "<open>")
    names |= dict.fromkeys(("eoi_token", "eoa_token"), "<close>")
    return transformers.TokenizersBackend(
        tokenizer_object=own,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="<end>",
        extra_special_tokens=names,
    )


def describe_gemma3():
    text = TEXT | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config={**TOWER}, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    return config, "Gemma3", {"image_seq_length": 4}, "Gemma3", SQUARE, "<open>"


def describe_gemma4():
    text = TEXT | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"global_head_dim": 16, "use_bidirectional_attention": "vision"}
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": TEXT["vocab_size"]}
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}
    sizes = {"patch_size": 2, "pooling_kernel_size": 2}
    config = transformers.Gemma4Config(
        text_config=text, vision_config=tower | sizes, image_token_id=IMAGE, video_token_id=VIDEO
    )
    others = {"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}}
    return config, "Gemma4", others, "Gemma4", sizes | {"max_soft_tokens": 70}, "<image>"


def describe_llava():
    config = transformers.LlavaConfig(
        text_config={**TEXT}, vision_config={**TOWER}, image_token_index=IMAGE
    )
    fields = {"patch_size": 4, "num_additional_image_tokens": 1}
    fields["vision_feature_select_strategy"] = "default"
    sizes = {"size": {"shortest_edge": 16}, "crop_size": SQUARE["size"]}
    return config, "Llava", fields, "CLIP", sizes, "<image>\\n"


def describe_idefics3(kind=transformers.Idefics3Config):
    config = kind(
        text_config={**TEXT}, vision_config={**TOWER}, image_token_id=IMAGE, pad_token_id=256
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return config, "Idefics3", {"image_seq_len": 4}, "Idefics3", sizes, "<image>"


def _describe_qwen(kind, processor, tower, **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "intermediate_size": 24} | tower
    config = kind(
        text_config=TEXT | {"rope_parameters": rope} | text,
        vision_config=tower,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=OPEN,
        vision_end_token_id=CLOSE,
    )
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 1600}, "patch_size": 4}
    return config, processor, {}, "Qwen2VL", sizes, "<open><image><close>"


def describe_qwen3_vl():
    tower = {"hidden_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
    tower["deepstack_visual_indexes"] = [0, 1]
    return _describe_qwen(transformers.Qwen3VLConfig, "Qwen3VL", tower)


def describe_qwen2_5_vl():
    tower = {"hidden_size": 16, "out_hidden_size": 32, "window_size": 16}
    tower["fullatt_block_indexes"] = [1]
    return _describe_qwen(transformers.Qwen2_5_VLConfig, "Qwen2_5_VL", tower)


def describe_qwen3_5():
    tower = {"hidden_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
    text = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return _describe_qwen(transformers.Qwen3_5Config, "Qwen3VL", tower, **text)


def describe_mistral3():
    config = transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral"},
        vision_config={**TOWER},
        image_token_index=IMAGE,
    )
    fields = {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"}
    sizes = {"size": {"longest_edge": 16}, "patch_size": 4}
    return config, "Pixtral", fields, "Pixtral", sizes, "<image>"


FAMILIES = {
    "gemma3": describe_gemma3,
    "gemma4": describe_gemma4,
    "llava": describe_llava,
    "idefics3": describe_idefics3,
    "smolvlm": lambda: describe_idefics3(transformers.SmolVLMConfig),
    "qwen2_vl": lambda: _describe_qwen(
        transformers.Qwen2VLConfig, "Qwen2VL", {"embed_dim": 16, "hidden_size": 32}
    ),
    "qwen2_5_vl": describe_qwen2_5_vl,
    "qwen3_vl": describe_qwen3_vl,
    "qwen3_5": describe_qwen3_5,
    "mistral3": describe_mistral3,
}


def save_vision_model(folder, family):
    config, processor, fields, image_processor, sizes, image = FAMILIES[family]()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        # Some start as zeros, and all too small for a wrong mask to show.
        for weight in (each for each in model.parameters() if each.dim() > 1):
            weight.normal_(0, 0.15)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    # As in LLaVA's own, the processor adds the start token.
    template = TEMPLATE.replace("START", "<s>" * (family != "llava")).replace("IMAGE", image)
    files = {
        "processor_config": fields | {"processor_class": f"{processor}Processor"},
        "preprocessor_config": sizes | {"image_processor_type": f"{image_processor}ImageProcessor"},
        "chat_template": {"chat_template": template},
    }
    for name, written in files.items():
        (folder / f"{name}.json").write_text(json.dumps(written))
    return folder
