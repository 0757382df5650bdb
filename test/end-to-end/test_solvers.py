"""memopt-solve, checked by replaying what it writes."""

import csv
import json
import math
import random

import numpy
import pytest

from tools import DATA, call

# The best extra cost, in percent, of three solvers in the FastSA paper, at 0.9, 0.8 and 0.7.
PUBLISHED = {
    "layered-100": ("0.0", "0.3", "2.2"),
    "layered-250": ("0.0", "0.0", "2.6"),
    "layered-500": ("0.03", "2.3"),
    "layered-1000": ("0.4", "2.5", "7.4"),
    "fcn8": ("0.0", "0.1", "3.0"),
    "resnet50": ("0.1", "0.3", "0.8"),
}
TRACES = ["iopddl-G", "iopddl-Y", "pangu-2.6b", "resnet50"]
CAPACITY = 2**20


def needs(folder):
    return pytest.mark.skipif(not (DATA / folder).exists(), reason=f"MEMOPT_DATA has no {folder}/")


def measure_peak(graph, schedule):
    latest, ends = {}, {}
    for step, node in enumerate(schedule):
        ends.update({latest[operand]: step for operand in graph[node]["inputs"]})
        latest[node] = ends[step] = step
    changes = [0] * (len(schedule) + 1)
    for start, end in ends.items():
        changes[start] += graph[schedule[start]]["size"]
        changes[end + 1] -= graph[schedule[start]]["size"]
    live = 0
    return max(live := live + change for change in changes)


def measure_extra_cost(path, fraction, folder):
    graph = json.loads(path.read_text())
    call("solve", "remat", path, f"--fraction={fraction}", "-o", folder / "schedule.json")
    schedule = json.loads((folder / "schedule.json").read_text())
    assert set(schedule) == set(range(len(graph)))
    assert measure_peak(graph, schedule) <= math.ceil(
        fraction * measure_peak(graph, range(len(graph)))
    )
    return 100 * (
        sum(graph[node]["cost"] for node in schedule) / sum(node["cost"] for node in graph) - 1
    )


def measure_packing(path, folder, *options):
    """Returns the size, and the peak of live bytes."""
    call("solve", "pack", path, *options, "-o", folder / "placed.csv")
    with (folder / "placed.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [
            [int(row[key]) for key in ("lower", "upper", "offset", "size")]
            for row in csv.DictReader(file)
        ]
    lower, upper, offset, length = numpy.array(sorted(rows)).T
    end = offset + length
    live, peak = numpy.zeros(0, dtype=int), 0
    for index in range(len(rows)):
        live = live[upper[live] > lower[index]]
        assert ((end[live] <= offset[index]) | (end[index] <= offset[live])).all()
        live = numpy.append(live, index)
        peak = max(peak, length[live].sum())
    return end.max(), peak


@needs("remat")
@pytest.mark.parametrize("name", PUBLISHED)
def test_recomputation_matches_the_published_solvers(name, tmp_path):
    for fraction, best in zip((0.9, 0.8, 0.7), PUBLISHED[name], strict=False):
        extra = measure_extra_cost(DATA / "remat" / f"{name}.json", fraction, tmp_path)
        assert round(extra, len(best.split(".")[1])) <= float(best)


@needs("packing")
@pytest.mark.parametrize("name", TRACES)
def test_traces_pack_within_a_percent(name, tmp_path):
    size, peak = measure_packing(DATA / "packing" / f"{name}.csv", tmp_path)
    assert size <= 1.01 * peak


@needs("packing")
@pytest.mark.parametrize("letter", "ABCDEFGHIJK")
def test_hard_instances_fit(letter, tmp_path):
    path = DATA / "packing" / f"minimalloc-{letter}.csv"
    assert measure_packing(path, tmp_path, f"--capacity={CAPACITY}")[0] <= CAPACITY


def test_a_chain_and_its_gradient_fit_in_a_third(tmp_path):
    draw, depth = random.Random(0), 40
    inputs = [
        [index - 1] * (index > 0) + [2 * depth - index - 1] * (index > depth)
        for index in range(2 * depth)
    ]
    path = tmp_path / "graph.json"
    path.write_text(
        json.dumps([{"size": 10, "cost": draw.randint(1, 9), "inputs": each} for each in inputs])
    )
    assert 0 < measure_extra_cost(path, 0.33, tmp_path) < 50
    message = call("solve", "remat", path, "--fraction=0.05", "-o", tmp_path / "none", status=3)
    assert "found no schedule within 21" in message and not (tmp_path / "none").exists()


def test_a_table_from_a_spreadsheet(tmp_path):
    path = tmp_path / "buffers.csv"
    path.write_bytes(
        b'\xef\xbb\xbfsize,id,upper,lower\r\n8,"a, b",2,0\r\n4,c,4,1\r\n8,d,4,2\r\n\r\n'
    )
    assert measure_packing(path, tmp_path) == (12, 12)
    assert '"a, b"' in (tmp_path / "placed.csv").read_text()
    call("solve", "pack", path, "--capacity=11", "-o", tmp_path / "none", status=3)


@pytest.mark.parametrize(
    ("solver", "text", "message"),
    [
        ("pack", "id,lower,size\na,0,4\n", "upper"),
        ("pack", "id,lower,upper,size\na,0,1,4.5\n", "4.5"),
        ("remat", '{"size": 1}', "is not a JSON list of nodes"),
        ("remat", '[{"size": -1, "cost": 1, "inputs": []}]', "node 0 needs a 'size'"),
        (
            "remat",
            '[{"size": 1, "cost": 1, "inputs": [0]}]',
            "the input 0, which is no earlier node",
        ),
    ],
)
def test_bad_problems_are_named(solver, text, message, tmp_path):
    (tmp_path / "problem").write_text(text)
    options = ["--fraction=0.8"] * (solver == "remat")
    assert message in call(
        "solve", solver, tmp_path / "problem", *options, "-o", tmp_path / "out", status=1
    )
