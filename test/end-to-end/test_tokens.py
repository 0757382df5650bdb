"""The tokens that train are the tokenizer's own, and the model has a place for each."""

import shutil
import sys

import huggingface_hub
import memopt
import peft
import pytest
import tokenizers
import torch
import transformers

from bases import QUICK, SMALL, WORDS, save_base, write_jsonl
from rows import IGNORED, prepare, unpad
from tools import IS_SANITIZED, ROOT, measure_peak

pytestmark = pytest.mark.usefixtures("cache")

DECODER = transformers.AutoModelForCausalLM
T5 = "google-t5/t5-small"


def test_a_decoders_text_has_one_start_and_one_end(chat_model, tmp_path):
    base = shutil.copytree(chat_model, tmp_path / "base")
    core = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    ends = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **ends)
    tokenizer.save_pretrained(base)
    texts = ["A lost card.", "<|im_start|>A lost card.", "<|im_start|>A lost card.<|im_end|>\n"]
    prepared = prepare(base, write_jsonl(tmp_path / "rows.jsonl", text=texts))
    ids = [*tokenizer(texts[0])["input_ids"], tokenizer.eos_token_id]
    assert unpad(prepared, "input_ids", "labels") == [(ids, [IGNORED, *ids[1:]])] * 3


def test_an_encoders_text_has_one_start_and_one_end(bert, tmp_path):
    texts = ["A lost card.", "[CLS] A lost card. [SEP]"]
    prepared = prepare(bert, write_jsonl(tmp_path / "rows.jsonl", text=texts, label=[0, 1]))
    ids = transformers.AutoTokenizer.from_pretrained(bert)(texts[0])["input_ids"]
    assert unpad(prepared, "input_ids") == [(ids,)] * 2


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_the_embedding_grows_for_new_tokens(options, is_tied, chat_model, tmp_path):
    config = transformers.AutoConfig.from_pretrained(chat_model, tie_word_embeddings=is_tied)
    base = save_base(tmp_path / "base", DECODER, config, chat_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<sql>"]})
    tokenizer.save_pretrained(base)
    data = write_jsonl(tmp_path / "rows.jsonl", text=["card <sql> bank"] * 8)
    result = memopt.finetune(base, data, tmp_path / "run", data, **QUICK | options)
    model, old = DECODER.from_pretrained(result.out), DECODER.from_pretrained(base)
    rows, start = (each.get_input_embeddings().weight for each in (model, old))
    assert len(rows) == len(tokenizer) == len(start) + 2
    moved = (rows[tokenizer.convert_tokens_to_ids("<sql>")] - start.mean(0)).abs().mean()
    assert 1e-4 < moved < 1e-2
    models = [model]
    if options:
        models.append(peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "adapter"))
    ids = tokenizer("card <sql> bank<|im_end|>", return_tensors="pt")["input_ids"]
    for each in models:
        assert each(ids, labels=ids).loss.item() == pytest.approx(result.eval_loss, abs=1e-4)


def test_positions_that_start_after_the_padding(tmp_path):
    config = transformers.RobertaConfig(max_position_embeddings=514, **SMALL)
    base = save_base(tmp_path / "base", transformers.AutoModel, config, "FacebookAI/roberta-base")
    transformers.AutoTokenizer.from_pretrained(base, model_max_length=10**30).save_pretrained(base)
    data = write_jsonl(tmp_path / "rows.jsonl", text=["card " * 600, "bank"], label=[0, 1])
    (longest,), _ = unpad(prepare(base, data), "input_ids")
    model = transformers.AutoModel.from_pretrained(base)
    assert model(torch.tensor([longest])).last_hidden_state.shape[1] == 512
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.tensor([[0, *longest]]))


@pytest.fixture
def t5(tmp_path):
    """Its tokenizer is only SentencePiece's file."""
    transformers.AutoConfig.from_pretrained(T5).save_pretrained(tmp_path / "t5")
    shutil.copy(huggingface_hub.hf_hub_download(T5, "spiece.model"), tmp_path / "t5")
    return tmp_path / "t5"


def test_relative_positions_have_no_limit(t5, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", source=["card " * 1500], target=["bank"])
    expected = transformers.AutoTokenizer.from_pretrained(T5)(
        "card " * 1500, truncation=True, max_length=1024
    )
    assert unpad(prepare(t5, data, max_length=1024), "input_ids") == [(expected["input_ids"],)]


def test_a_question_outlasts_its_context(t5, tmp_path):
    columns = {"context": ["card " * 99], "question": ["Which bank?"], "answer": ["help"]}
    prepared = prepare(t5, write_jsonl(tmp_path / "rows.jsonl", **columns), max_length=16)
    expected = prepared.tokenizer("card " * 11 + "card\nWhich bank?")["input_ids"]
    assert len(expected) == 16 and unpad(prepared, "input_ids") == [(expected,)]


def test_a_model_that_writes_texts_needs_a_target(t5, tmp_path):
    with pytest.raises(memopt.MemoptError, match="give --label-column"):
        prepare(t5, write_jsonl(tmp_path / "rows.jsonl", text=WORDS, url=WORDS))


def test_unknown_tokens_are_counted(t5, tmp_path, capfd):
    targets = ["age < 3", "age > 3", "a <= b"]
    prepare(t5, write_jsonl(tmp_path / "rows.jsonl", source=WORDS[:3], target=targets))
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    count = sum(tokenizer.unk_token_id in ids for ids in tokenizer(targets)["input_ids"])
    assert f"warning: {count} targets hold <unk>" in capfd.readouterr().err


@pytest.mark.parametrize("lengths", [(30, 3), (3, 30), (30, 31), (31, 30), (20, 20), (7, 8)])
def test_a_pair_is_truncated_as_by_its_tokenizer(lengths, bert, tmp_path):
    first, second = (" ".join((WORDS[:5] * 9)[:length]) for length in lengths)
    columns = {"premise": [first] * 2, "hypothesis": [second] * 2, "label": [0, 1]}
    prepared = prepare(bert, write_jsonl(tmp_path / "rows.jsonl", **columns), max_length=16)
    expected = prepared.tokenizer(first, second, truncation=True, max_length=16)
    assert unpad(prepared, "input_ids")[0] == (expected["input_ids"],)


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers hold on to freed memory")
def test_a_long_pair_takes_memory_in_proportion(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/python:{ROOT}/test/support")
    peaks = []
    for length in (10, 21_000):
        texts = ["card " * length, "bank"]
        data = write_jsonl(tmp_path / "rows.jsonl", premise=texts, hypothesis=texts, label=[0, 1])
        script = "import rows, sys; rows.prepare(*sys.argv[1:])"
        peaks.append(measure_peak([sys.executable, "-c", script, bert, data]))
    assert peaks[1] - peaks[0] < 2**26
