"""The benchmark commands, on the smallest of their small workloads. No time is asserted."""

import json
import re
from pathlib import Path

import memopt
import pytest
import transformers

import tools
from bases import CHAT, make_texts, write_jsonl

SMALL = ["conv-lstm", "--small", "--device=cpu", "--jobs=1"]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs it in this process, which has imported PyTorch, and returns the records."""
    monkeypatch.syspath_prepend(tools.ROOT / "test/bench")
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path / "cache"))
    from benchmark import main

    def run(*words, status=0):
        assert main([f"--results={tmp_path / 'results.json'}", *words]) == status
        return json.loads((tmp_path / "results.json").read_text())

    return run


def list_sides(records):
    return sorted((record["side"], record["variant"], "error" in record) for record in records)


def test_runs_add_up_and_a_wrong_loss_stops_one(bench, tmp_path, monkeypatch, capsys):
    first = bench(*SMALL, "--budgets", "roomy", "--peers", "eager")
    assert list_sides(first) == [
        ("check", "", False),
        ("memopt", "roomy", False),
        ("pytorch", "eager", False),
    ]
    assert "| workload | memopt roomy | eager |" in capsys.readouterr().out

    more = ("--budgets", "roomy", "1KiB", "--peers", "eager", "checkpointing", "--resume")
    second = bench(*SMALL, *more, status=1)
    assert second[:3] == first
    assert list_sides(second[3:]) == [("memopt", "1KiB", True), ("pytorch", "checkpointing", False)]
    assert "does not fit" in second[-1]["error"]

    # A runtime that ignores the peer's weights.
    faulty = tmp_path / "build/bin"
    faulty.mkdir(parents=True)
    (faulty / "memopt-compile").symlink_to(*tools.command("compile"))
    script = f'#!/bin/sh\nexec "{tools.command("run")[0]}" "$@" --weights=random\n'
    (faulty / "memopt-run").write_text(script)
    (faulty / "memopt-run").chmod(0o755)
    monkeypatch.setattr(tools, "BUILD", faulty.parent)
    monkeypatch.setenv("MEMOPT_BUILD", str(faulty.parent))
    third = bench(*SMALL, "--budgets", "roomy", "--peers", status=1)
    assert list_sides(third[5:]) == [("check", "", True)]
    assert "wrong first loss" in third[5]["error"]


def test_both_sides_train_the_same_experts(bench):
    records = bench("gpt-oss", "--small", "--device=cpu", "--jobs=1")
    assert list_sides(records) == [
        ("check", "", False),
        ("memopt", "roomy", False),
        ("pytorch", "checkpointing", False),
    ]
    assert records[1]["trained"] == records[2]["trained"]


@pytest.mark.usefixtures("bench")
def test_transformers_reads_a_folder_in_mxfp4():
    from model_folders import make_model_folder
    from workloads import WORKLOADS

    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        make_model_folder(WORKLOADS["gpt-oss"].make_small()),
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        output_loading_info=True,
    )
    assert not any(found.values())
    experts = model.model.layers[0].mlp.experts
    assert experts.gate_up_proj.std().item() == pytest.approx(0.023, rel=0.1)


def test_a_peer_that_wins_is_shown(bench, tmp_path, capsys):
    def record(side, variant, milliseconds, mebibytes):
        where = {"card": "A card", "small": False, "versions": {"torch": "2"}, "options": ""}
        what = {"workload": "resnet50", "side": side, "variant": variant}
        return where | what | {"seconds": milliseconds / 1000, "bytes": mebibytes * 2**20}

    outdated = record("memopt", "roomy", 10, 1000)
    records = [outdated, record("memopt", "roomy", 40, 2000), record("pytorch", "graphs", 20, 6000)]
    (tmp_path / "results.json").write_text(json.dumps(records))
    bench("--show", f"--plot={tmp_path / 'plot.svg'}")
    table = capsys.readouterr().out.replace("\N{MULTIPLICATION SIGN}", "x")
    assert "A card: torch 2." in table
    figures = "40.0 ms, 2,000 MiB | 20.0 ms, 6,000 MiB | 0.50x (graphs wins) | 3.00x (graphs)"
    assert f"| resnet50 | {figures} |" in table
    assert all(word in (tmp_path / "plot.svg").read_text() for word in ("resnet50", "graphs"))


def test_an_epoch_is_timed_through_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tools.ROOT / "test/bench")
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(memopt.__file__).parents[1]), prepend=":")
    from epochs import main

    data = write_jsonl(tmp_path / "rows.jsonl", prompt=make_texts(16), completion=make_texts(16, 1))
    words = ["qwen-mixed", "--small", "--layers=1", "--sides=memopt", "--starts=none"]
    assert main([*words, "--budgets=1GiB", f"--data={data}", f"--out={tmp_path}"]) == 0
    (record,) = json.loads((tmp_path / "results.json").read_text())
    assert len(record["step_seconds"]) == 2
    assert record["planned"]["budget_bytes"] == 2**30
    # A later start on a GPU reads the report of each cached program.
    programs = [*tmp_path.glob("cache/programs/*/model.mopt")]
    assert programs and all(each.with_name("plan.json").exists() for each in programs)
    assert f"{record['tokens']:,} tokens" in capsys.readouterr().out
    assert re.search(r"\d\.\d\d  step 1/2", (tmp_path / "log.txt").read_text())

    # The peer's rows have as many tokens.
    from epoch_sides import encode_rows

    rows = encode_rows(transformers.AutoTokenizer.from_pretrained(CHAT), data)
    assert sum(len(row["input_ids"]) for row in rows) == record["tokens"]
