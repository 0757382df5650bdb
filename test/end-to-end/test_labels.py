"""Labels become the classes or scores that were meant, and a checkpoint's head keeps its own."""

import json
import shutil

import memopt
import pytest
import torch
import transformers
from scipy import stats
from sklearn import metrics

from bases import ENCODER, QUICK, SMALL, WORDS, make_texts, save_base, write_jsonl
from rows import list_classes, prepare

pytestmark = pytest.mark.usefixtures("cache")

CLASSIFIER = transformers.AutoModelForSequenceClassification
FROZEN = QUICK | {"lr": 0.0}


def write_labels(path, names):
    path.write_text("text;label\n" + "".join(f"row {at};{name}\n" for at, name in enumerate(names)))
    return path


def predict(folder, texts):
    """A row at a time, and so without padding."""
    model = CLASSIFIER.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])


@pytest.mark.parametrize(
    ("names", "classes", "indices", "said"),
    [
        (["1", "0", "1.0", "0,0", "+1", "NA"], ["0", "1"], [1, 0, 1, 0, 1], "left out 1 row"),
        (["1", "-1", "0", "", "-1"], ["0", "1"], [1, 0], "left out 3 rows with no label"),
        (["1", "-1", "1"], ["-1", "1"], [1, 0, 1], "2 classes: -1 (1), 1 (2)"),
        (["10", "9", "2"], ["2", "9", "10"], [2, 1, 0], "3 classes"),
        (
            ["spam", "Spam ", "spam", "none"],
            ["none", "spam"],
            [1, 1, 1, 0],
            "one class each: Spam = spam",
        ),
    ],
)
def test_spellings_and_missing_labels(names, classes, indices, said, bert, tmp_path, capfd):
    prepared = prepare(bert, write_labels(tmp_path / "rows.csv", names))
    assert (list_classes(prepared), prepared.sets[0]["labels"].tolist()) == (classes, indices)
    assert said in capfd.readouterr().err


def test_a_number_with_a_comma_is_no_class(bert, tmp_path):
    with pytest.raises(memopt.MemoptError, match="line 2: '1,200' in 'label' is not a plain"):
        prepare(bert, write_labels(tmp_path / "rows.csv", ["1,200", "950", "12,500"]))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"tags": ["a b", "b"]}, {"task": "multi-label"}),
        ({"labels": ["a|b", "b"]}, {"task": "multi-label"}),
        ({"a": [1, 0], "b": [True, True]}, {"label_column": "a,b"}),
    ],
)
def test_several_classes_however_they_are_written(columns, options, bert, tmp_path):
    prepared = prepare(
        bert, write_jsonl(tmp_path / "rows.jsonl", text=WORDS[:2], **columns), **options
    )
    assert list_classes(prepared) == ["a", "b"]
    assert prepared.sets[0]["labels"].tolist() == [[1, 1], [0, 1]]


def test_given_classes_may_include_minus_one(bert, tmp_path):
    data = write_labels(tmp_path / "rows.csv", ["1", "-1", "0"])
    assert prepare(bert, data, classes="-1,0,1").sets[0]["labels"].tolist() == [2, 0, 1]


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_scores_train_a_regression(options, bert, tmp_path):
    texts = make_texts(10)
    scores = [round(len(text) / 70, 2) for text in texts]
    data = write_jsonl(tmp_path / "rows.jsonl", text=texts, label=scores)
    result = memopt.finetune(bert, data, tmp_path / "run", data, **QUICK | options)
    assert transformers.AutoConfig.from_pretrained(result.out).problem_type == "regression"
    found = predict(result.out, texts).flatten()
    expected = {
        "eval_loss": metrics.mean_squared_error(scores, found),
        "eval_mse": metrics.mean_squared_error(scores, found),
        "eval_mae": metrics.mean_absolute_error(scores, found),
        "eval_pearson": stats.pearsonr(scores, found.double()).statistic,
        "eval_spearman": stats.spearmanr(scores, found).statistic,
    }
    assert result.eval_metrics == pytest.approx(expected, abs=1e-4)


def test_lists_train_a_multi_label_head(bert, tmp_path):
    texts, classes = make_texts(10), ["bank", "card", "help"]
    lists = [[word for word in classes if word in text] for text in texts]
    data = write_jsonl(tmp_path / "rows.jsonl", text=texts, labels=lists)
    result = memopt.finetune(bert, data, tmp_path / "run", data, **QUICK)
    config = transformers.AutoConfig.from_pretrained(result.out)
    assert config.problem_type == "multi_label_classification"
    meant = torch.tensor([[float(name in row) for name in config.label2id] for row in lists])
    logits = predict(result.out, texts)
    expected = {
        "eval_loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, meant).item(),
        "eval_accuracy": metrics.accuracy_score(meant, logits > 0),
        "eval_f1_micro": metrics.f1_score(meant, logits > 0, average="micro"),
        "eval_f1_macro": metrics.f1_score(meant, logits > 0, average="macro"),
    }
    assert result.eval_metrics == pytest.approx(expected, abs=1e-4)


def test_a_short_batch_of_scores_takes_pytorchs_step(tmp_path):
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(intermediate_size=48, num_labels=1, **quiet, **SMALL)
    base, scores = save_base(tmp_path / "base", CLASSIFIER, config, ENCODER), [0.5, -2.25, 1.75]
    data = write_jsonl(tmp_path / "rows.jsonl", text=WORDS[:3], score=scores)
    recipe = QUICK | {"optimizer": "sgd", "no_clip": True, "lr": 1.0}
    result = memopt.finetune(base, data, tmp_path / "run", **recipe)
    model, tokenizer = CLASSIFIER.from_pretrained(base), prepare(base, data).tokenizer
    model(**tokenizer(WORDS[:3], return_tensors="pt"), labels=torch.tensor(scores)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    found = CLASSIFIER.from_pretrained(result.out).state_dict()
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """Its tags are in no sorted order."""
    tags = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"]))
    config = transformers.BertConfig(id2label=tags, initializer_range=0.5, **SMALL)
    head = transformers.AutoModelForTokenClassification
    return save_base(tmp_path_factory.mktemp("tagger"), head, config, ENCODER)


@pytest.mark.parametrize("are_numbers", [False, True])
def test_a_head_keeps_the_order_of_its_labels(are_numbers, tagger, tmp_path, capfd):
    tag = transformers.pipeline("token-classification", str(tagger), ignore_labels=[], device="cpu")
    words = [text.replace("unbelievably", "so").split() for text in make_texts(9)]
    tags = [[token["entity"] for token in tag(" ".join(row))] for row in words]
    if are_numbers:
        tags = [[[*tag.model.config.id2label.values()].index(n) for n in row] for row in tags]
    data = write_jsonl(tmp_path / "rows.jsonl", tokens=words, ner_tags=tags)
    result = memopt.finetune(tagger, data, tmp_path / "run", data, **FROZEN)
    log = capfd.readouterr().err
    assert result.eval_accuracy == 1 and "is kept, in its order" in log
    assert ("so 0 is O, 1 is B-PER" in log) == are_numbers
    assert transformers.AutoConfig.from_pretrained(result.out).id2label == tag.model.config.id2label


def test_a_head_for_as_many_other_labels_is_replaced(tagger, tmp_path, capfd):
    data = write_jsonl(tmp_path / "rows.jsonl", tokens=[WORDS[:4]], tags=[["A", "B", "C", "D"]])
    result = memopt.finetune(tagger, data, tmp_path / "run", **FROZEN)
    assert "for O, B-PER, I-PER, B-LOC, is replaced by a new one" in capfd.readouterr().err
    head = transformers.AutoModelForTokenClassification
    old, new = (head.from_pretrained(folder) for folder in (tagger, result.out))
    torch.testing.assert_close(new.bert.state_dict(), old.bert.state_dict())
    assert not torch.isclose(new.classifier.weight, old.classifier.weight).all(1).any()


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_decoder_and_its_tokenizer_agree_on_padding(side, chat_model, tmp_path):
    base, texts = shutil.copytree(chat_model, tmp_path / "base"), make_texts(10)
    changes = {"config": {"pad_token_id": 0}, "tokenizer_config": {"padding_side": side}}
    for name, fields in changes.items():
        path = base / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    labels = torch.arange(10) % 2
    data = write_jsonl(tmp_path / "rows.jsonl", text=texts, label=labels.tolist())
    result = memopt.finetune(base, data, tmp_path / "run", data, **QUICK)
    alone = predict(result.out, texts)
    loss = torch.nn.functional.cross_entropy(alone, labels).item()
    assert result.eval_loss == pytest.approx(loss, abs=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.out)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    torch.testing.assert_close(CLASSIFIER.from_pretrained(result.out)(**batch).logits, alone)
