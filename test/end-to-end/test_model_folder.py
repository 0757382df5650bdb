"""A stranger's model trains from its own weights and tokenizer, or is refused."""

import json
import shutil

import memopt
import pytest
import torch
import transformers
from memopt.data.tasks import Task
from memopt.models.pretrained import Pretrained
from memopt.models.weights import Weights

from bases import INTENTS, QUICK, WORDS, change_config, pickle_weights, write_intents, write_jsonl

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def base(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "base")


def load_weights(folder, task=Task.CLASSIFICATION, classes=INTENTS, allows_pickle=False):
    source = Pretrained.configure(str(folder), task, 8, classes)
    found = Weights(source, 0, allows_pickle)
    return {name: found.read(name) for name in found.names}


def assert_refused(base, message, **options):
    data = write_intents(base.with_name("rows.csv"), WORDS)
    with pytest.raises(memopt.MemoptError, match=message) as refusal:
        memopt.finetune(base, data, base.with_name("run"), **QUICK, **options)
    assert str(base) in str(refusal.value) and not base.with_name("run").exists()


def test_a_pickle_is_loaded_only_when_allowed(base):
    weights = pickle_weights(base)
    with pytest.raises(memopt.MemoptError, match="add --allow-pickle"):
        load_weights(base)
    converted = load_weights(base, allows_pickle=True)
    assert all(torch.equal(converted[f"bert.{name}"], each) for name, each in weights.items())


def test_a_models_own_code_is_not_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(memopt.MemoptError, match="custom code"):
        memopt.plan(tmp_path, target="h100")
    assert not (tmp_path / "ran").exists()


def test_a_head_of_a_models_own_is_not_offered(tmp_path, monkeypatch):
    transformers.GPT2Config(auto_map={"AutoModelForMaskedLM": "own.Head"}).save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda _: "yes")
    with pytest.raises(memopt.MemoptError, match=r"(?s)cannot build a masked-lm.*custom code"):
        memopt.plan(tmp_path, task="masked-lm", target="h100")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("task", [Task.CLASSIFICATION, Task.MASKED_LM, Task.SEQ2SEQ])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 64}, r"word_embeddings.weight' has shape \[30522, 32\], not \[30522, 64"),
        ({"num_hidden_layers": 2}, r"layer\.1\..* is missing"),
    ],
)
def test_weights_are_not_made_up_to_suit_a_config(fields, message, task, base):
    change_config(base, **fields)
    with pytest.raises(memopt.MemoptError, match=f"do not match its config.*{message}"):
        load_weights(base, task)


def test_a_head_for_other_classes_is_replaced(base, capfd):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    model.save_pretrained(base)
    weights = load_weights(base)
    assert not any(name.startswith("classifier.") for name in weights)
    assert torch.equal(weights["bert.pooler.dense.weight"], model.bert.pooler.dense.weight)
    assert "warning" not in capfd.readouterr().err


def test_a_random_language_head_is_named_each_time(base, capfd):
    for _ in range(2):
        load_weights(base, Task.MASKED_LM)
        assert "these are random: cls.predictions." in capfd.readouterr().err


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_a_tokenizer_is_not_made_up(family, tmp_path):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "base")
    data = write_jsonl(tmp_path / "rows.jsonl", text=WORDS[:2], label=INTENTS[:2])
    with pytest.raises(memopt.MemoptError, match="has no tokenizer"):
        memopt.finetune(tmp_path / "base", data, tmp_path / "run", **QUICK)


@pytest.mark.parametrize("text", ['{"cut', "[]"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_description_is_refused(name, text, base):
    (base / name).write_text(text)
    assert_refused(base, f"cannot load the {'config' if name == 'config.json' else 'tokenizer'}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "unheard-of"}, "unheard-of"),
        ({"num_attention_heads": 5}, "not a multiple"),
        ({"vocab_size": -1}, "negative dimension"),
    ],
)
def test_an_impossible_config_is_refused(fields, message, base):
    change_config(base, **fields)
    assert_refused(base, message)


def test_a_damaged_pickle_is_refused(base):
    pickle_weights(base)
    (base / "pytorch_model.bin").write_bytes((base / "pytorch_model.bin").read_bytes()[:1000])
    assert_refused(base, "cannot load the weights", allow_pickle=True)
