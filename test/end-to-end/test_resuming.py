"""A run that is stopped in any way goes on as it began, and a finished one stays finished."""

import datetime
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import memopt
import psutil
import pytest
from memopt.cli import main
from memopt.data.prepared import Start
from safetensors.torch import load_file

from bases import QUICK, WORDS, write_intents, write_jsonl
from tools import ROOT

pytestmark = pytest.mark.usefixtures("cache")

RECIPE = QUICK | {"device": "cpu", "lr": 3e-3, "seed": 7, "schedule": "constant", "save_every": 2}


@pytest.fixture
def data(tmp_path):
    return write_intents(tmp_path / "rows.csv", WORDS)


def read_steps(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@contextmanager
def start_endless_run(model, data, out, *flags):
    """In a process group of its own, as under a shell. It gives way after a few steps."""
    recipe = [f"--{n.replace('_', '-')}={v}" for n, v in RECIPE.items() if n != "save_every"]
    words = ["finetune", model, "--data", data, "--out", out, "--steps=1000000", *recipe, *flags]
    line, how = [sys.executable, "-m", "memopt", *words], {"cwd": ROOT / "python"}
    with subprocess.Popen(line, stderr=subprocess.PIPE, process_group=0, **how) as process:
        try:
            log = out / "metrics.jsonl"
            while not log.exists() or log.read_text().count("\n") < 5:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def assert_goes_on_exactly(model, data, out, **options):
    """The resume is given no more than it needs."""
    steps = len(read_steps(out)) + 2
    assert main(["finetune", "--resume", f"--out={out}", f"--steps={steps}"]) == 0
    unbroken = memopt.finetune(
        model, data, out.with_name("unbroken"), steps=steps, **RECIPE | options
    ).out
    found, expected = (load_file(each / "model.safetensors") for each in (out, unbroken))
    assert all(found[name].equal(values) for name, values in expected.items())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=["ctrl-c", "hangup"])
def test_a_signal_saves_though_nobody_reads_the_log(number, bert, data, tmp_path):
    with start_endless_run(bert, data, tmp_path / "run") as process:
        process.stderr.close()
        os.killpg(process.pid, number)
        assert process.wait(timeout=60) != 0
    assert_goes_on_exactly(bert, data, tmp_path / "run")


def test_after_a_kill_nothing_goes_on_running(bert, data, tmp_path):
    flags = ("--save-every=2", "--gpus=2")
    with start_endless_run(bert, data, tmp_path / "run", *flags) as process:
        assert psutil.Process(process.pid).children()
        process.kill()
        # The pipe stays open for as long as any of them lives.
        process.communicate(timeout=60)
    (config := tmp_path / "run/config.json").write_text("mine")
    assert main(["finetune", "--resume", f"--out={config.parent}"]) == 1
    config.unlink()
    assert_goes_on_exactly(bert, data, tmp_path / "run", gpus=2)


def test_a_difference_is_named(bert, data, tmp_path, capfd):
    run = memopt.finetune(bert, data, tmp_path / "run", **RECIPE).out
    with pytest.raises(memopt.MemoptError, match="started with --seed=7, and this is --seed=8"):
        memopt.finetune(out=run, resume=True, epochs=2, seed=8)
    memopt.finetune(out=run, resume=True, epochs=2, lr=0.5)
    assert "started with --lr=0.003, and this is --lr=0.5" in capfd.readouterr().err
    assert [step["lr"] for step in read_steps(run)] == pytest.approx([3e-3] * 3 + [0.5] * 3)


def test_a_finished_run_is_not_rewound(bert, data, tmp_path, capfd):
    run = memopt.finetune(bert, data, tmp_path / "run", **RECIPE | {"steps": 2}).out
    early = (run / "checkpoint.safetensors").read_bytes()
    memopt.finetune(out=run, resume=True, steps=5)
    (run / "checkpoint.safetensors").write_bytes(early)
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert memopt.finetune(bert, data, run, resume=True).steps == 5
    assert "is finished, at step 5" in capfd.readouterr().err
    with pytest.raises(memopt.MemoptError, match="no checkpoint of its last step"):
        memopt.finetune(out=run, resume=True, steps=9)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_template_keeps_the_first_days_date(chat_model, tmp_path, monkeypatch, capfd):
    template = tmp_path / "dated.jinja"
    turns = "{% for each in messages %}{{ each.content }}<|im_end|>{% endfor %}"
    template.write_text("{{ strftime_now('%d %b %Y') }}: " + turns)
    chat = [{"role": "user", "content": "Today?"}, {"role": "assistant", "content": "Yes."}]
    data = write_jsonl(tmp_path / "rows.jsonl", messages=[chat] * 4)
    with monkeypatch.context() as past:
        long_ago = Start(today=datetime.datetime(2020, 2, 29))
        past.setattr("memopt.training.finetuning._find_start", lambda *_: long_ago)
        run = memopt.finetune(chat_model, data, tmp_path / "run", chat_template=template, **RECIPE)
    assert "29 Feb 2020: Today?" in capfd.readouterr().err
    assert memopt.finetune(out=run.out, resume=True, epochs=2).steps == 2
    log = capfd.readouterr().err
    assert "29 Feb 2020: Today?" in log and "encode differently" not in log
