"""Rows may come from objects and from the Hub, and take memory in proportion to their text."""

import sys

import datasets
import memopt
import pandas
import pytest
import torch

from bases import INTENTS, WORDS
from rows import list_classes, prepare, unpad, write_records
from tools import IS_SANITIZED, ROOT, measure_peak

RECORDS = [{"text": word, "label": INTENTS[at % 3]} for at, word in enumerate(WORDS)]


def number_classes():
    """Of the rows that it stores, it selects all but the first."""
    stored = datasets.Dataset.from_list([RECORDS[-1], *RECORDS]).class_encode_column("label")
    return stored.select(range(1, len(stored)))


SOURCES = {
    "a list": lambda: RECORDS,
    "a DataFrame": lambda: pandas.DataFrame([*RECORDS, {"text": "no label"}], index=range(5, 15)),
    "a Dataset": number_classes,
    "a transform": lambda: datasets.Dataset.from_dict({"at": range(len(RECORDS))}).with_transform(
        lambda rows: {key: [RECORDS[at][key] for at in rows["at"]] for key in RECORDS[0]}
    ),
    "a DatasetDict": lambda: datasets.DatasetDict(train=number_classes()),
    "the Hub": lambda: "someone/intents:small",
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_gives_the_files_rows(source, bert, tmp_path, monkeypatch):
    def load_dataset(*names, split):
        assert (*names, split) == ("someone/intents", "small", None)
        return datasets.DatasetDict(test=None, train=number_classes())

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    expected = prepare(bert, write_records(tmp_path / "rows.jsonl", RECORDS))
    found = prepare(bert, SOURCES[source]())
    assert list_classes(found) == list_classes(expected) == INTENTS
    assert unpad(found, "input_ids") == unpad(expected, "input_ids")
    assert found.sets[0]["labels"].equal(expected.sets[0]["labels"])


def test_tensors_in_cells_are_numbers(bert):
    rows = [{"text": word, "label": torch.tensor(at % 2)} for at, word in enumerate(WORDS)]
    assert list_classes(prepare(bert, rows)) == ["0", "1"]


def test_a_frame_with_a_repeated_column_is_refused(bert):
    with pytest.raises(memopt.MemoptError, match="2 columns named 'label'"):
        prepare(bert, pandas.DataFrame([["card", 0, 1]], columns=["text", "label", "label"]))


@pytest.mark.parametrize("path", ["absent/train.csv", "here/train", "train"])
def test_a_mistyped_path_is_not_sent_to_the_hub(path, bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", None)
    (tmp_path / "here").mkdir()
    with pytest.raises(memopt.MemoptError, match=f"{path}: no such file"):
        prepare(bert, path)


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers hold on to freed memory")
def test_neither_a_long_row_nor_epochs_take_memory(bert, tmp_path, monkeypatch):
    """Padded for each epoch, these rows would take 7 GiB."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/python")
    script = (
        "import sys; from memopt.data import preparing;"
        "options = {'batch_size': 8, 'epochs': 30, 'seed': 0};"
        "preparing.prepare(sys.argv[1], sys.argv[2:], options)"
    )
    peaks = []
    for texts in (["card"], ["a lost card"] * 20_000 + ["card " * 600]):
        data = write_records(tmp_path / "rows.jsonl", ({"text": text} for text in texts))
        peaks.append(measure_peak([sys.executable, "-c", script, bert, data]))
    assert peaks[1] - peaks[0] < 2**26
