"""Architectures that the importer was not written for."""

import memopt
import pytest
import torch
import transformers

from models import check_gradients, export_plainly, padded_rows, unsettle
from networks import image_rows

TEXT = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


def make_swin():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    config = transformers.SwinConfig(depths=[2, 1], num_heads=[2, 2], num_labels=5, **sizes)
    return transformers.SwinForImageClassification, config, image_rows(4, 16, 5)


def make_segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16]}
    stages |= {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2,
        num_attention_heads=[1, 2],
        decoder_hidden_size=16,
        num_labels=5,
        **stages,
    )
    batch = image_rows(4, 32, 5) | {"labels": torch.randint(0, 5, (4, 32, 32))}
    return transformers.SegformerForSemanticSegmentation, config, batch


def make_deberta():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    config = transformers.DebertaV2Config(num_labels=5, pooler_hidden_size=32, **relative, **TEXT)
    return transformers.DebertaV2ForSequenceClassification, config, padded_rows(4, 24, classes=5)


def make_wav2vec2():
    front = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        num_labels=5, mask_time_prob=0, classifier_proj_size=16, **front, **positions, **TEXT
    )
    batch = {"input_values": torch.randn(4, 400), "labels": torch.randint(0, 5, (4,))}
    return transformers.Wav2Vec2ForSequenceClassification, config, batch


def make_gemma3():
    heads = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3TextConfig(use_cache=False, **heads, **TEXT | layers)
    return transformers.Gemma3ForCausalLM, config, padded_rows(4, 24)


class Loss(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *columns, **named):
        return self.model(**named or dict(zip(self.names, columns, strict=True))).loss


def build(make, **settings):
    torch.manual_seed(0)
    head, config, batch = make()
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    config.update(settings)
    return unsettle(head(config)), batch


@pytest.mark.parametrize(
    ("make", "settings", "options"),
    [
        (make_segformer, {}, {}),
        (make_gemma3, {}, {}),
        # PyTorch's exporter fails on these three without the changes.
        (make_swin, {"_attn_implementation": "eager"}, {}),
        (make_deberta, {"problem_type": "single_label_classification"}, {}),
        (make_wav2vec2, {}, {"dynamo": False}),
    ],
)
def test_plain_exports(make, settings, options, device, tmp_path):
    model, batch = build(make, **settings)
    module = Loss(model, list(batch))
    model = export_plainly(module, batch, tmp_path / "model.onnx", optimize=False, **options)
    check_gradients(module, batch, model, tmp_path, device)


@pytest.mark.parametrize("make", [make_swin, make_deberta, make_wav2vec2])
def test_our_export_needs_no_changes(make, device, tmp_path):
    model, batch = build(make)
    memopt.export(model, batch, tmp_path / "model.onnx")
    assert model.config.problem_type is None
    check_gradients(model.train(), batch, tmp_path / "model.onnx", tmp_path, device)
