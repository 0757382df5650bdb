"""Evaluation, the best weights, and the other controls of `memopt finetune`."""

import json
import math
import subprocess
import sys

import datasets
import memopt
import numpy as np
import peft
import pytest
import seqeval.metrics
import sklearn.metrics
import sklearn.utils
import torch
import transformers
from memopt import option_files
from memopt.cli import main
from memopt.training import evaluating
from memopt.training.text_scores import compare_texts
from PIL import Image
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load_file
from transformers.data.metrics.squad_metrics import compute_f1

from bases import (
    INTENTS,
    QUICK,
    SMALL,
    make_texts,
    save_base,
    save_small_tokenizer,
    write_intents,
    write_jsonl,
)
from networks import Perceptron, point_rows
from ranks import name_launcher
from tools import ROOT

pytestmark = pytest.mark.usefixtures("cache")

ON_CPU = QUICK | {"device": "cpu"}
CLASSIFIER = transformers.AutoModelForSequenceClassification
DECODER = transformers.AutoModelForCausalLM
TEXTS = make_texts()


def read_lines(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


def list_evaluated(run):
    return [line for line in read_lines(run) if "eval_loss" in line]


def classify(folder, texts):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    with torch.no_grad():
        return CLASSIFIER.from_pretrained(folder)(**batch.convert_to_tensors("pt")).logits


def hold_out(count, share, seed=42):
    rows = datasets.Dataset.from_dict({"row": range(count)})
    return list(rows.train_test_split(test_size=share, seed=seed)["test"]["row"])


def tune_points(out, **options):
    """Its labels are noise, so what is held out soon gets worse."""
    torch.manual_seed(0)
    usual = ON_CPU | {"eval_split": 0.25, "lr": 0.02, "schedule": "constant"}
    model = Perceptron()
    return model, memopt.finetune(model, point_rows(32), out, **usual | options)


def test_a_share_is_held_out_and_evaluated_from_the_start(tmp_path, capfd):
    options = {"eval_every": 4, "eval_on_start": True, "epochs": 1.6, "warmup": 0.25}
    model, result = tune_points(tmp_path, schedule="linear", **options)
    lines = read_lines(tmp_path)
    assert [line["step"] for line in lines] == list(range(math.ceil(1.6 * 6) + 1))
    assert [line["step"] for line in list_evaluated(tmp_path)] == [0, 4, 8, 10]
    assert all({"step", "loss", "seconds"} <= line.keys() for line in lines)
    log, first = capfd.readouterr().err, min(hold_out(32, 0.25))
    assert f"holding out 8 of 32 rows for evaluation: row {first}, " in log
    assert "perplexity" not in log

    warmup = transformers.TrainingArguments(warmup_steps=0.25).get_warmup_steps(10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    share = transformers.get_linear_schedule_with_warmup(optimizer, warmup, 10).lr_lambdas[0]
    assert [line["lr"] for line in lines[1:]] == pytest.approx([0.02 * share(n) for n in range(10)])

    torch.manual_seed(0)
    start = Perceptron()
    held = {name: each[hold_out(32, 0.25)] for name, each in point_rows(32).items()}
    assert lines[0]["eval_loss"] == pytest.approx(start.eval()(**held).item(), abs=1e-5)
    assert result.eval_loss == pytest.approx(model.eval()(**held).item(), abs=1e-5)
    with Image.open(tmp_path / "metrics.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(2**20)}
    # Those of the training loss and of evaluation's.
    assert {(31, 119, 180), (255, 127, 14)} <= colours


def test_the_log_names_what_is_held_out_and_gives_a_perplexity_for_tokens(tmp_path, capfd, warned):
    """GPT-2 asks for a mask when it sees padding, though its rows need none."""
    tokenizer, base = save_small_tokenizer(tmp_path / "base"), tmp_path / "base"
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), **ids, **SMALL)
    DECODER.from_config(config).save_pretrained(base)
    data = write_jsonl(tmp_path / "rows.jsonl", text=TEXTS[:4], label=[0, 1, 0, 1])
    for task in ("causal-lm", "classification"):
        options = {"task": task, "eval_split": 0.25, "text_column": "text"}
        memopt.finetune(base, data, tmp_path / task, **ON_CPU | options)
        log, line = capfd.readouterr().err, hold_out(4, 0.25)[0] + 1
        assert f"holding out 1 of 4 rows for evaluation: line {line}\n" in log
        assert "rows.jsonl: 1 row\n" in log
        assert ("perplexity" in log) == (task == "causal-lm")
    assert "attention_mask" not in warned.text


def test_patience_stops_a_run_and_its_best_weights_are_the_result(tmp_path):
    model, result = tune_points(tmp_path, steps=200, eval_every=2, patience=3)
    best = min(list_evaluated(tmp_path), key=lambda line: line["eval_loss"])
    assert (result.best_step, result.steps) == (best["step"], best["step"] + 6)
    assert result.eval_loss == best["eval_loss"] < read_lines(tmp_path)[-1]["eval_loss"]
    held = {name: each[hold_out(32, 0.25)] for name, each in point_rows(32).items()}
    assert model.eval()(**held).item() == pytest.approx(best["eval_loss"], abs=1e-5)
    assert not (tmp_path / "memopt.best").exists()
    assert tune_points(tmp_path, steps=200, eval_every=2, patience=3, resume=True)[1] == result


@pytest.mark.parametrize("error", [memopt.MemoptError, KeyboardInterrupt], ids=["saves", "dies"])
def test_a_resume_finds_the_best_weights_as_they_were(error, tmp_path, monkeypatch):
    """The fifth evaluation fails. One that dies has better weights than its checkpoint knows."""
    losses = {0: 9.0, 2: 5.0, 4: 6.0, 6: 4.0, 8: 4.5, 10: 4.2, 12: 3.0}
    usual = evaluating.Evaluation.run

    def evaluate(evaluation, step, is_last):
        done = step.ranks.call(memopt.runtime.sessions.Session.read_info)[0]["steps_done"]
        if losses[done] is None:
            raise error("cut short")
        return usual(evaluation, step, is_last) | {"eval_loss": losses[done]}

    monkeypatch.setattr(evaluating.Evaluation, "run", evaluate)
    options = {"steps": 12, "eval_every": 2, "patience": 2, "save_every": 5, "eval_on_start": True}
    losses[8] = None
    with pytest.raises(error):
        tune_points(tmp_path / "run", **options)
    losses |= {6: 7.0, 8: 4.5}
    resumed = tune_points(tmp_path / "run", resume=True, **options)[1]
    # Step 6 is taken again only after a death, and is then no better.
    expected = (6, 10) if error is memopt.MemoptError else (2, 6)
    assert (resumed.best_step, resumed.steps) == expected
    assert [line["step"] for line in read_lines(resumed.out)] == list(range(expected[1] + 1))
    assert len(list_evaluated(resumed.out)) == expected[1] // 2 + 1
    plain = tune_points(tmp_path / "plain", steps=expected[0])[1]
    found, wanted = (load_file(each.out / "model.safetensors") for each in (resumed, plain))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def test_f1_picks_the_adapter_and_classes_have_their_weights(bert, tmp_path, capfd):
    meant = np.array([0, 1, 2, 0, 0, 1] * 4)[: len(TEXTS)]
    data = write_jsonl(tmp_path / "rows.jsonl", text=TEXTS, label=[INTENTS[n] for n in meant])
    options = {"eval_split": 0.4, "metric": "F1", "eval_every": 2, "class_weights": "balanced"}
    options |= {"lora_rank": 2, "lr": 0.03, "epochs": 3}
    result = memopt.finetune(bert, data, tmp_path / "run", **ON_CPU | options)
    log = capfd.readouterr().err
    assert "checked against PyTorch" in log and "padded" not in log
    best = max(list_evaluated(result.out), key=lambda line: line["eval_f1"])
    assert result.best_step == best["step"] < result.steps

    held = hold_out(len(TEXTS), 0.4)
    logits, meant, trained = classify(result.out, [TEXTS[n] for n in held]), meant[held], meant
    for kind in ("macro", "micro", "weighted"):
        expected = sklearn.metrics.f1_score(meant, logits.argmax(1), average=kind)
        assert result.eval_metrics[f"eval_f1_{kind}"] == pytest.approx(expected)
    assert best["eval_f1"] == best["eval_f1_macro"]
    weights = sklearn.utils.compute_class_weight(
        "balanced", classes=np.arange(3), y=np.delete(trained, held)
    )
    loss = torch.nn.functional.cross_entropy(
        logits, torch.tensor(meant), torch.tensor(weights).float()
    )
    assert result.eval_loss == pytest.approx(loss.item(), abs=1e-4)


def test_tags_are_scored_by_entities_and_weighed_by_name(bert, tmp_path, capfd):
    words = [text.split() for text in TEXTS]
    kinds = {"card": "B-X", "bank": "I-X", "money": "B-Y"}
    tags = [[kinds.get(word, "O") for word in row] for row in words]
    data = write_jsonl(tmp_path / "rows.jsonl", tokens=words, tags=tags)
    options = {"metric": "f1", "class_weights": {"O": 0.2}, "lr": 0.01, "epochs": 2}
    result = memopt.finetune(bert, data, tmp_path / "run", data, **ON_CPU | options)
    assert "padded" not in capfd.readouterr().err
    model = transformers.AutoModelForTokenClassification.from_pretrained(result.out)
    tokenizer, logits = transformers.AutoTokenizer.from_pretrained(result.out), []
    for row in words:
        batch = tokenizer(row, is_split_into_words=True, return_tensors="pt")
        logits.append(model(**batch).logits[0, list(map(batch.word_ids().index, range(len(row))))])
    found = [[model.config.id2label[n] for n in row.argmax(1).tolist()] for row in logits]
    assert 0 < result.eval_metrics["eval_f1"] < 1
    assert result.eval_metrics["eval_f1"] == pytest.approx(seqeval.metrics.f1_score(tags, found))
    labels = torch.tensor([model.config.label2id[tag] for row in tags for tag in row])
    weights = torch.tensor([0.2 if tag == "O" else 1 for tag in model.config.id2label.values()])
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), labels, weights)
    assert result.eval_loss == pytest.approx(loss.item(), abs=1e-4)


def score_answers(found, meant):
    scorer = RougeScorer(["rouge1", "rougeL"])
    rouge = list(map(scorer.score, meant, found))
    return {
        "eval_exact_match": np.mean(np.array(found) == meant),
        "eval_f1": np.mean(list(map(compute_f1, meant, found))),
        **{f"eval_{n}": np.mean([row[n].fmeasure for row in rouge]) for n in scorer.rouge_types},
    }


@pytest.mark.parametrize("task", ["chat", "seq2seq"])
def test_generated_answers_score_as_those_of_transformers(task, tmp_path, device):
    tokenizer = save_small_tokenizer(base := tmp_path / "base")
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    if task == "chat":
        head, config = DECODER, transformers.LlamaConfig(intermediate_size=48, **sizes, **SMALL)
    else:
        head, sizes = transformers.AutoModelForSeq2SeqLM, sizes | {"decoder_start_token_id": 0}
        config = transformers.T5Config(d_model=32, d_ff=48, d_kv=8, num_layers=1, **sizes)
    save_base(base, head, config, base)
    asked = TEXTS[1:13]
    meant = [" ".join(text.split()[:2]) for text in asked]
    data = write_jsonl(tmp_path / "rows.jsonl", prompt=asked, completion=meant)
    options = {"task": task, "metric": "rouge", "max_new_tokens": 6, "steps": 45, "eval_every": 15}
    options |= {"lr": 0.01, "device": device.removeprefix("--device=")}
    result = memopt.finetune(base, data, tmp_path / "run", data, **QUICK | options)
    assert result.eval_metrics["eval_rougeL"] == max(
        line["eval_rougeL"] for line in list_evaluated(result.out)
    )
    model, found = head.from_pretrained(result.out), []
    for text in asked:
        chat = [{"role": "user", "content": text}]
        if task == "chat":
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(text, return_tensors="pt").input_ids
        made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)
        made = made[0, ids.shape[1] * (task == "chat") :]
        found.append(tokenizer.decode(made, skip_special_tokens=True).strip())
    expected = score_answers(found, meant)
    assert 0 < expected["eval_rouge1"] < 1
    assert {name: result.eval_metrics[name] for name in expected} == pytest.approx(expected)


def test_rouge_reads_any_script():
    figures = compare_texts(["кошка спит", "猫が寝る"], ["кошка ест", "猫が走る"])
    assert figures["rouge1"] == figures["f1"] == pytest.approx((1 / 2 + 3 / 4) / 2)


def test_under_a_launcher_all_ranks_stop_together(bert, tmp_path):
    data = write_intents(tmp_path / "rows.csv", TEXTS)
    options = ON_CPU | {"gpus": 2, "eval_split": 0.3, "metric": "f1", "patience": 2, "steps": 50}
    (config := tmp_path / "run.yaml").write_text(json.dumps(options))
    words = ("finetune", bert, "--data", data, "--out", tmp_path / "run", "--config", config)
    line = (*name_launcher("mpirun", 2), sys.executable, "-m", "memopt", *words)
    done = subprocess.run(line, cwd=ROOT / "python", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stopped early") == 1
    last, other = (read_lines(tmp_path / "run", f"metrics{n}.jsonl")[-1] for n in ("", ".rank-1"))
    assert (last["step"], last["eval_f1"]) == (other["step"], other["eval_f1"])
    held = hold_out(len(TEXTS), 0.3)
    logits = classify(tmp_path / "run", [TEXTS[n] for n in held])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(held) % 3)
    best = read_lines(tmp_path / "run")[last["best_step"] - 1]
    assert best["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_peft_loads_rslora_at_the_scale_that_trained(chat_model, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", text=TEXTS[1:5])
    options = {"lora_rank": 8, "lora_alpha": 6, "lora_targets": "q_proj,up_proj:2:6,v_proj:3:5"}
    options |= {"use_rslora": True, "lr": 0.01, "epochs": 2}
    result = memopt.finetune(chat_model, data, tmp_path / "run", data, **ON_CPU | options)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(result.out)
    assert model.peft_config["default"].use_rslora and model.peft_config["default"].lora_alpha == 6
    scales = {n[-6:]: x.scaling["default"] for n, x in model.named_modules() if "lora_A" in dir(x)}
    expected = {"q_proj": 6 / 8**0.5, "p_proj": 6 / 2**0.5, "v_proj": 5 / 3**0.5}
    assert scales == pytest.approx(expected)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.out)
    batch = tokenizer([t + tokenizer.eos_token for t in TEXTS[1:5]], padding=True)
    ids, mask = (torch.tensor(batch[name]) for name in ("input_ids", "attention_mask"))
    loss = model(input_ids=ids, labels=ids.masked_fill(mask == 0, -100)).loss
    assert result.eval_loss == pytest.approx(loss.item(), abs=1e-4)
    # The runtime refuses an adapter whose config has another scale than the program.
    memopt.merge(result.out, tmp_path / "merged")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "--patience needs rows to evaluate"),
        ({"eval_split": 10}, "above 0 and below 1"),
        ({"eval_split": 0.99}, "leaves none of 22 rows"),
        ({"eval_split": 0.5, "eval_data": [{}]}, "and not both"),
        ({"eval_split": 0.5, "metric": "mse"}, "--metric takes loss, accuracy, f1,"),
        ({"eval_split": 0.5, "generate": True}, "--generate does not apply to the task seq"),
        ({"warmup": 2.5}, "whole steps, or a share below 1"),
        ({"use_rslora": True}, "--lora-rank; give that too"),
        ({"class_weights": [1, 2]}, "2 numbers for 3 classes: lost card, refund, top-up"),
        ({"class_weights": {"refunds": 2}}, "and the classes are"),
        ({"class_weights": "1,-1,1"}, "must be 0 or more"),
        ({"class_weights": "0,0,0"}, "no weight to any class"),
    ],
)
def test_a_control_that_cannot_work_is_refused(options, message, bert, tmp_path):
    data = write_intents(tmp_path / "rows.csv", TEXTS)
    with pytest.raises(memopt.MemoptError, match=message):
        memopt.finetune(bert, data, tmp_path / "run", **ON_CPU | options)
    assert not (tmp_path / "run").exists()


def test_a_file_gives_what_the_command_leaves_out(tmp_path):
    (path := tmp_path / "run.yaml").write_text(
        "lr: 1e-4\nbatch-size: 4\nsteps: 9\nclasses: [no, yes, 01]\nlora_targets: q, v\n"
        "class_weights: {no: 2}\nno_shuffle: yes\nbudget: 8 GiB\nseed:\nout: a\n",
        encoding="utf-16",
    )
    assert option_files.complete({"epochs": 2, "out": "b", "lr": None}, path) == {
        "lr": 1e-4,
        "batch_size": 4,
        "epochs": 2,
        "classes": ["no", "yes", "01"],
        "lora_targets": ["q", "v"],
        "class_weights": ["no=2"],
        "no_shuffle": True,
        "budget": "8 GiB",
        "seed": None,
        "out": "b",
    }
    path.write_text(f"out: {tmp_path / 'run'}\nsteps: 3\nlr: 0.5\n")
    assert memopt.finetune(Perceptron(), point_rows(8), config=path, device="cpu").steps == 3
    assert read_lines(tmp_path / "run")[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlearning_rate: 1", "line 2: 'learning_rate' is no option; did you mean 'lr'?"),
        ("epoch: 1", "did you mean 'epochs'?"),
        ("lr: 0,001", "line 1: 'lr' is '0,001', and must be a number"),
        ("lora-rank: 1\nlora_rank: 2", "line 2: 'lora_rank' is given twice"),
        ("lr: [1, 2]", "takes one value"),
        ("lr=1", "holds no options"),
        ("lr: 1\n\tseed: 2", "line 2"),
        ("lr: 1", "give --out"),
    ],
)
def test_a_fault_in_the_file_has_its_line(text, message, tmp_path, capfd):
    (path := tmp_path / "run.yaml").write_text(text)
    assert main(["finetune", f"--config={path}"]) == 1
    assert message in capfd.readouterr().err
