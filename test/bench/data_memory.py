"""The host memory that preparing a million rows takes, beyond what a thousand take."""

import argparse
import csv
import itertools
import sys
import tempfile
import time
from pathlib import Path

from measuring import MIB
from tools import DATA, measure_peak

PREPARE = (
    "import sys; from memopt.data import preparing;"
    "preparing.prepare(sys.argv[1], sys.argv[2:], {'batch_size': 8, 'epochs': 3, 'seed': 0})"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    model = parser.parse_args().model
    with (DATA / "banking77/train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    # Each is a text of its own, so that none can be shared.
    numbered = ((f"{text} {n}", label) for n, (text, label) in enumerate(itertools.cycle(rows)))
    with tempfile.TemporaryDirectory() as work:
        path, peaks = Path(work, "rows.csv"), []
        for count in (1_000, 1_000_000):
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([header, *itertools.islice(numbered, count)])
            start = time.perf_counter()
            peaks.append(measure_peak([sys.executable, "-c", PREPARE, model, path]))
        seconds, size = time.perf_counter() - start, path.stat().st_size
    print(f"{size // MIB} MiB of CSV  {seconds:.0f} s  {(peaks[1] - peaks[0]) // MIB} MiB more")


if __name__ == "__main__":
    main()
