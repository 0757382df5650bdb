"""The verdicts, as lines of JSON. Of several lines for one entry and precision, the last counts."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum


class Verdict(StrEnum):
    AGREES = "agrees"
    # Beyond the criterion for fp32, but within what rounding does to PyTorch's own result.
    ROUNDS = "rounds"
    DIFFERS = "differs"
    # With its cause, before the first step.
    REFUSED = "refused"
    # A crash, or an error that names no cause in the model.
    FAILS = "fails"
    # PyTorch does not train it, as it is shrunk.
    UNTESTED = "untested"


@dataclass(frozen=True)
class Result:
    entry: str
    precision: str
    device: str
    verdict: str
    reason: str
    time: str


def read(path):
    """By entry and precision."""
    lines = path.read_text().splitlines() if path.exists() else []
    found = (Result(**json.loads(line)) for line in lines)
    return {(each.entry, each.precision): each for each in found}


def append(path, result):
    """In one write, so that the lines of several workers do not mix."""
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(asdict(result)).encode() + b"\n")
