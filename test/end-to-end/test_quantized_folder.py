"""`memopt finetune` on a checkpoint that is quantized already."""

import shutil

import memopt
import pytest
import torch
import transformers

from bases import (
    ENCODER,
    QUICK,
    SMALL,
    WORDS,
    change_config,
    pickle_weights,
    save_base,
    write_intents,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def base(tmp_path):
    pytest.importorskip("bitsandbytes")
    # With AVX-512, bitsandbytes misdecodes rows that are narrower than its blocks.
    config = transformers.BertConfig(intermediate_size=128, **SMALL | {"hidden_size": 128})
    plain = save_base(tmp_path / "plain", transformers.AutoModel, config, ENCODER)
    folder = shutil.copytree(plain, tmp_path / "base")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModel.from_pretrained(plain, quantization_config=nf4, device_map="cpu")
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_the_result_loads_as_a_plain_model(options, base, tmp_path):
    data = write_intents(tmp_path / "rows.csv", WORDS)
    memopt.finetune(base, data, tmp_path / "run", **options | QUICK | {"lr": 0.0})
    expected = transformers.AutoModel.from_pretrained(base, device_map="cpu").dequantize()
    found = transformers.AutoModel.from_pretrained(tmp_path / "run")
    assert not hasattr(found.config, "quantization_config")
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 2}, r"layer\.1\..* is missing"),
        ({"quantization_config": {"quant_method": "hqq", "bits": 4}}, "is quantized with hqq"),
        ({"quantization_config": "nf4"}, "cannot load the config"),
    ],
)
def test_layers_are_not_made_up(fields, message, base, tmp_path):
    change_config(base, **fields)
    with pytest.raises(memopt.MemoptError, match=message):
        memopt.finetune(base, write_intents(tmp_path / "rows.csv", WORDS), tmp_path / "run")


def test_it_is_not_converted(base, tmp_path):
    pairs = write_jsonl(tmp_path / "rows.jsonl", source=WORDS[:4], target=WORDS[4:8])
    with pytest.raises(memopt.MemoptError, match="cannot be joined to a decoder"):
        memopt.finetune(base, pairs, tmp_path / "run", task="seq2seq")
    pickle_weights(base)
    intents = write_intents(tmp_path / "rows.csv", WORDS)
    with pytest.raises(memopt.MemoptError, match="cannot be read from a pickle"):
        memopt.finetune(base, intents, tmp_path / "run", allow_pickle=True)
