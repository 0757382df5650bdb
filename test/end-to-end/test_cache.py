"""The cache keeps to its size, and takes nothing from a command that is under way."""

import pytest
from memopt import cache


@pytest.fixture(autouse=True)
def room_for_two(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path))
    monkeypatch.setenv("MEMOPT_CACHE_GIB", str(2500 / 2**30))


def take(key):
    return cache.fill("exports", key, lambda folder: (folder / "file").write_bytes(bytes(1000)))


def test_what_was_used_longest_ago_goes_first(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    folders = {}
    for key in "abac":
        with cache.in_use():
            folders[key] = take(key)
    assert [key for key, folder in folders.items() if folder.exists()] == ["a", "c"]
    assert (tmp_path / "notes.txt").exists()


def test_an_entry_in_use_stays():
    with cache.in_use():
        folders = list(map(take, "abc"))
        with cache.in_use():
            pass
        assert all(folder.exists() for folder in folders)
    assert sum(folder.exists() for folder in folders) == 2
