"""Uploads and kernels that run side by side: within the budget, and with the same results."""

import pytest
import torch

from models import export_plainly, take
from tools import Run, call, compile_model, write_rows

ROWS, FEATURES = 64, 2**15
BATCH_BYTES = ROWS * FEATURES * 4
# With these, the budget is the arena and the graph alone.
BARE_CARD = '{"runtime_bytes": 0, "startup_bytes": 0}'


class Towers(torch.nn.Module):
    """Three chains that need nothing of each other."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.towers = torch.nn.ModuleList(torch.nn.Linear(FEATURES, 4) for _ in range(3))

    def forward(self, x, labels):
        logits = sum(tower(x).tanh() for tower in self.towers)
        return torch.nn.functional.cross_entropy(logits, labels)


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("towers"), Towers()
    rows = {"x": torch.randn(3 * ROWS, FEATURES), "labels": torch.randint(4, (3 * ROWS,))}
    export_plainly(model, take(rows, 0, ROWS), folder / "model.onnx", dynamo=False)
    return folder / "model.onnx", write_rows(rows, folder / "rows")


def test_overlap_takes_only_room_that_is_left(towers, tmp_path):
    (tmp_path / "card.json").write_text(BARE_CARD)
    options = ("--target", tmp_path / "card.json", "--host-budget=0")

    def plan(budget):
        report = compile_model(towers[0], tmp_path / "model.mopt", budget, *options)
        call("opt", towers[0], "-o", tmp_path / "plan.mlir", budget, *options)
        assert sum(report["breakdown"].values()) == report["peak_bytes"] <= report["budget_bytes"]
        text = (tmp_path / "plan.mlir").read_text()
        return report, ["memopt.inbox_bytes" in text, "memopt.branch_bytes" in text]

    smallest, overlaps = plan("--budget=min")
    assert overlaps == [False, False]
    assert plan(f"--budget={smallest['peak_bytes']}")[1] == [False, False]
    roomy, overlaps = plan("--budget=1GiB")
    assert overlaps == [True, True]
    assert roomy["breakdown"]["activations"] >= 2 * BATCH_BYTES
    assert roomy["step_seconds"] < smallest["step_seconds"]


def test_overlap_changes_no_result(towers, device, tmp_path):
    """The evaluation comes between a batch's upload and its step."""
    (model, data), runs = towers, []
    for budget in ("min", "2GiB"):
        program = tmp_path / f"{budget}.mopt"
        compile_model(model, program, f"--budget={budget}", "--precision=fp32")
        runs.append(
            Run(program, data, tmp_path / budget, device, "--epochs=2", "--eval-data", data)
        )
    assert len(set(runs[0].losses)) == 6
    assert runs[1].losses == pytest.approx(runs[0].losses, rel=1e-4)
