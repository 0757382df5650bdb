"""What `memopt finetune` leaves outlives failures, other runs and a move to another machine."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import memopt
import pytest
from memopt import Step
from memopt.cli import main
from memopt.training.loops import Loop

from bases import QUICK, WORDS, pickle_weights, write_intents, write_jsonl
from networks import Perceptron, point_rows
from ranks import name_launcher

pytestmark = pytest.mark.usefixtures("cache")

# The CPU gives the same bits each time.
EXACT = QUICK | {"device": "cpu"}
ADAPTED = EXACT | {"lora_rank": 4, "save_every": 1}
LONGER = ADAPTED | {"epochs": 2}


def read_folder(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def merge(run, out, *flags):
    assert main(["merge", str(run), f"--out={out}", *flags]) == 0
    return read_folder(out)


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", text=WORDS)


@pytest.fixture
def run(chat_model, texts, tmp_path):
    return memopt.finetune(chat_model, texts, tmp_path / "run", **ADAPTED).out


def test_a_refused_resume_changes_nothing(chat_model, texts, run, tmp_path):
    before = read_folder(run)
    with pytest.raises(memopt.MemoptError, match="--lora-rank=4, and this is --lora-rank=2"):
        memopt.finetune(chat_model, texts, run, resume=True, **LONGER | {"lora_rank": 2})
    others = write_jsonl(tmp_path / "others.jsonl", text=WORDS[::-1])
    with pytest.raises(memopt.MemoptError, match="other rows"):
        memopt.finetune(chat_model, others, run, resume=True, **LONGER)
    assert read_folder(run) == before


@contextmanager
def limit_files(size):
    """Stands in for a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


# The first stops the record, and the second the tokenizer.
@pytest.mark.parametrize("room", [16, 2**20])
def test_a_full_disk_leaves_the_run_whole(room, chat_model, texts, run, monkeypatch):
    before, settle = read_folder(run), Step.set_hyperparameters

    def fill_disk_afterwards(*arguments, **_):
        settle(*arguments)
        undo.enter_context(limit_files(room))

    with pytest.raises(memopt.MemoptError, match=f"{run}.*too large"), ExitStack() as undo:
        undo.enter_context(monkeypatch.context()).setattr(
            Step, "set_hyperparameters", fill_disk_afterwards
        )
        memopt.finetune(chat_model, texts, run, resume=True, **LONGER)
    after = read_folder(run)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in ("memopt.json", "tokenizer.json"))
    assert memopt.finetune(chat_model, texts, run, resume=True, **LONGER).steps == 6
    assert json.loads((run / "memopt.json").read_text())["finished"] == 6


def test_a_merge_can_follow_one_that_filled_the_disk(run, tmp_path):
    with pytest.raises(memopt.MemoptError, match=r"merged.*too large"), limit_files(2**20):
        memopt.merge(run, tmp_path / "merged")
    assert merge(run, tmp_path / "merged") == merge(run, tmp_path / "expected")


def test_a_second_run_cannot_write_into_the_first(bert, tmp_path, monkeypatch):
    out, run_loop = tmp_path / "run", Loop.run
    others = write_jsonl(tmp_path / "others.jsonl", text=WORDS[:2], label=["yes", "no"])

    def start_another_first(loop):
        with pytest.raises(memopt.MemoptError, match="another run is writing"):
            memopt.finetune(bert, others, out, **EXACT)
        run_loop(loop)

    monkeypatch.setattr(Loop, "run", start_another_first)
    memopt.finetune(bert, write_intents(tmp_path / "rows.csv", WORDS), out, **EXACT)
    assert "refund" in json.loads((out / "config.json").read_text())["label2id"]


@pytest.mark.parametrize("weights", ["model.safetensors.index.json", "pytorch_model.bin"])
def test_a_models_folder_is_no_place_for_a_run(weights, chat_model, texts, tmp_path):
    out = shutil.copytree(chat_model, tmp_path / "base")
    (out / "model.safetensors").rename(out / weights)
    before = read_folder(out)
    with pytest.raises(memopt.MemoptError, match=f"already holds {weights}"):
        memopt.finetune(chat_model, texts, out, **ADAPTED)
    assert read_folder(out) == before


def test_an_adapter_finds_no_config_of_a_failed_run(chat_model, texts, tmp_path):
    with pytest.raises(memopt.MemoptError):
        memopt.finetune(chat_model, texts, tmp_path / "run", schedule="unknown", **EXACT)
    memopt.finetune(chat_model, texts, tmp_path / "run", **ADAPTED)
    assert not (tmp_path / "run/config.json").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:20], "cut short or corrupt"),
        (lambda text: "[]", "cut short or corrupt"),
        (lambda text: json.dumps(json.loads(text) | {"classes": 3}), "classes"),
        (lambda text: json.dumps(json.loads(text) | {"task": "sing"}), "sing"),
        (lambda text: '{"memopt_run": 3}', "version 3"),
    ],
)
def test_a_damaged_record_is_refused(damage, message, chat_model, texts, run, tmp_path):
    (run / "memopt.json").write_text(damage((run / "memopt.json").read_text()))
    with pytest.raises(memopt.MemoptError, match=f"(?s)memopt.json.*{message}"):
        memopt.merge(run, tmp_path / "merged")
    with pytest.raises(memopt.MemoptError, match=f"(?s)memopt.json.*{message}"):
        memopt.finetune(chat_model, texts, run, resume=True, **ADAPTED)


def test_a_record_of_version_1_is_read(chat_model, run, tmp_path):
    expected = merge(run, tmp_path / "expected")
    (run / "memopt.json").write_text(
        '{"memopt_run": 1, "data": "", "model": "/absent", "revision": null, "task": "causal-lm",'
        ' "classes": [], "length": 8, "seed": 42}'
    )
    assert merge(run, tmp_path / "merged", f"--base={chat_model}") == expected


def test_a_run_merges_on_another_machine(chat_model, texts, tmp_path, monkeypatch, capfd):
    base = shutil.copytree(chat_model, tmp_path / "base")
    # These weights have to be converted, into the cache.
    pickle_weights(base)
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path / "cache"))
    run = memopt.finetune(base, texts, tmp_path / "run", allow_pickle=True, **ADAPTED).out
    at_home = merge(run, tmp_path / "at-home", "--allow-pickle")

    shutil.rmtree(tmp_path / "cache")
    run, base = run.rename(tmp_path / "moved"), base.rename(tmp_path / "moved-base")
    with pytest.raises(memopt.MemoptError, match="--base"):
        memopt.merge(run, tmp_path / "away", allow_pickle=True)
    with pytest.raises(memopt.MemoptError, match="add --allow-pickle"):
        memopt.merge(run, tmp_path / "away", base=base)
    assert merge(run, tmp_path / "away", f"--base={base}", "--allow-pickle") == at_home


@pytest.fixture
def snapshot(chat_model, tmp_path, monkeypatch):
    """someone/chat in a cache of the Hub that is made here, and is not asked to update."""
    repository = tmp_path / "hub/models--someone--chat"
    folder = shutil.copytree(chat_model, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(folder.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return folder


def test_a_hub_out_of_reach_leaves_its_cache(snapshot, texts, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise httpx.ConnectError("no route")

    monkeypatch.setattr("huggingface_hub.HfApi.list_repo_tree", fail)
    assert memopt.finetune("someone/chat", texts, tmp_path / "run", **ADAPTED).steps == 3
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(memopt.MemoptError, match="cannot download 'someone/chat': no route"):
        memopt.finetune("someone/chat", texts, tmp_path / "other", **ADAPTED)


def test_a_run_keeps_to_the_revision_that_it_began_with(snapshot, texts, tmp_path):
    run = memopt.finetune("someone/chat", texts, tmp_path / "run", **ADAPTED).out
    before = merge(run, tmp_path / "before")

    second = shutil.copytree(snapshot, snapshot.with_name("b" * 40))
    for path in second.iterdir():
        path.write_bytes(b"")
    (snapshot.parents[1] / "refs/main").write_text(second.name)
    assert merge(run, tmp_path / "after") == before
    assert memopt.finetune("someone/chat", texts, run, resume=True, **LONGER).steps == 6


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_under_a_launcher_one_rank_writes(launcher, bert, tmp_path):
    data, options = write_intents(tmp_path / "rows.csv", WORDS), ADAPTED | {"gpus": 2}
    alone = memopt.finetune(bert, data, tmp_path / "alone", **options).out
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    words = ("finetune", bert, "--data", data, "--out", tmp_path / "run", *flags)
    done = subprocess.run(
        (*name_launcher(launcher, 2), sys.executable, "-m", "memopt", *words),
        cwd=Path(memopt.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    expected, found = read_folder(alone), read_folder(tmp_path / "run")
    assert found.keys() == expected.keys()
    assert found["model.safetensors"] == expected["model.safetensors"]


def test_a_module_is_refused_under_a_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(memopt.MemoptError, match="without a launcher"):
        memopt.finetune(Perceptron(), point_rows(8), tmp_path / "run", gpus=2, **EXACT)
