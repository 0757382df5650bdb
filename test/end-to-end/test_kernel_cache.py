"""MEMOPT_KERNEL_CACHE saves NVRTC's work, and never changes a program."""

import pytest

from tools import HAS_CUDA, call

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="this build has no NVRTC")


@pytest.fixture
def compile_with(perceptron, tmp_path, monkeypatch):
    """Returns the program's bytes."""

    def run(cache, *options):
        monkeypatch.setenv("MEMOPT_KERNEL_CACHE", str(cache))
        call("compile", perceptron.onnx, "-o", tmp_path / "model.mopt", *options)
        return (tmp_path / "model.mopt").read_bytes()

    return run


def list_entries(cache):
    """An entry that is written again gets another inode."""
    return {path: path.stat().st_ino for path in sorted(cache.glob("llvmcache-*"))}


def test_only_the_same_source_for_the_same_card_is_reused(compile_with, tmp_path):
    cache, entries = tmp_path / "new/cache", {}
    for options in (["--target=h100"], ["--target=a100"], ["--target=h100", "--optimizer=sgd"]):
        expected = compile_with("", *options)
        assert compile_with(cache, *options) == expected
        earlier, entries = entries, list_entries(cache)
        assert earlier.items() < entries.items()
        assert compile_with(cache, *options) == expected
        assert list_entries(cache) == entries


def test_a_damaged_entry_is_compiled_again(compile_with, tmp_path):
    cache = tmp_path / "cache"
    expected = compile_with(cache, "--target=h100")
    entry, another = list(list_entries(cache))[:2]
    whole = entry.read_bytes()
    flipped = whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]
    for damaged in (b"", whole[:-20], flipped, another.read_bytes()):
        entry.write_bytes(damaged)
        assert compile_with(cache, "--target=h100") == expected
        assert entry.read_bytes() == whole


def test_a_full_cache_loses_only_entries(compile_with, tmp_path):
    cache = tmp_path / "cache"
    cache.mkdir()
    for name in ("llvmcache-0", "weights"):
        with (cache / name).open("wb") as sparse:
            sparse.truncate(2**30 + 1)
    compile_with(cache, "--target=h100")
    assert not (cache / "llvmcache-0").exists() and (cache / "weights").exists()


def test_a_folder_that_cannot_be_made_is_named(perceptron, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMOPT_KERNEL_CACHE", str(perceptron.onnx / "cache"))
    message = call("compile", perceptron.onnx, "-o", tmp_path / "x", "--target=h100", status=1)
    assert "model.onnx/cache" in message and "MEMOPT_KERNEL_CACHE" in message
