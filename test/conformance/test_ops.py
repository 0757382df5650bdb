"""The conformance harness: every case is checked in the same ways, on every back end.

Programs run in the arena-checking mode, which fails a kernel that writes outside its results and
fills dead memory with NaN. Each also compiles for a GPU, with or without one.
"""

import pytest
import torch
from safetensors.torch import load_file

import cases_convolution  # noqa: F401 (it adds to CASES)
import cases_scans  # noqa: F401 (so does this)
import replay
from capi import open_session
from cases import CASES
from models import export_plainly
from tools import GRADIENT_PLAN, GRADIENT_RATE, HAS_GPU, call, recover_gradients, write_rows

NARROW_KERNELS = {
    "matmul",
    "attention",
    "convolution",
    "transposed_convolution",
    "recurrence",
    "linear_attention",
}

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


class Subject(torch.nn.Module):
    """A case as a model: its floats are parameters, and its loss weighs each result."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.case = case
        self.floats = torch.nn.ParameterList(
            torch.randn(shape) for shape in case.arguments if isinstance(shape, tuple)
        )
        self.data = [argument for argument in case.arguments if torch.is_tensor(argument)]
        self.weighting = torch.randn(self.apply_to(self.floats, self.data).shape)

    def apply_to(self, floats, data):
        return self.case.function(*floats, *data)

    @property
    def batch(self):
        """One row, which holds all the data."""
        tensors = [self.weighting, *self.data]
        return {f"data{index}": tensor[None] for index, tensor in enumerate(tensors)}

    def forward(self, weighting, *data):
        result = self.apply_to(self.floats, [tensor[0] for tensor in data])
        return (result * weighting[0]).sum(), result[None]

    def exact(self, floats):
        data = [tensor.double() if tensor.is_floating_point() else tensor for tensor in self.data]
        result = self.apply_to(floats, data)
        return (result * self.weighting).sum(), result


class Compiled:
    def __init__(self, case, folder, precision):
        self.subject = Subject(case)
        self.folder = folder
        self.program = folder / "case.mopt"
        self.data = write_rows(self.subject.batch, folder / "rows")
        model = export_plainly(
            self.subject,
            self.subject.batch,
            folder / "case.onnx",
            output_names=["loss", "result"],
            **({"optimize": False} if case.dynamo else {"dynamo": False}),
            opset_version=case.opset,
        )
        plan = folder / "case.mlir"
        options = ("--target=h100", f"--precision={precision}", *GRADIENT_PLAN, "--train=floats.*")
        call("opt", model, "--budget=16GiB", "-o", plan, *options)
        assert f'exec.launch "{case.kernel}"' in plan.read_text()
        call("compile", plan, "-o", self.program)

    def run(self, device):
        """The result, then the gradient of each float argument."""
        outputs, weights = (self.folder / f"{device}-{name}" for name in ("outputs", "weights"))
        with open_session(self.program, self.data, device) as session:
            session.predict(outputs)
            session.train_step(GRADIENT_RATE)
            session.save_weights(weights)
        before = self.subject.state_dict()
        after = load_file(weights)
        gradients = recover_gradients(before, {name: after[name] for name in before})
        return [load_file(outputs)["result"][0].double(), *gradients.values()]


def assert_close(ours, theirs, tolerance):
    for index, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert mine.shape == expected.shape
        error = (mine - expected).norm()
        assert error <= tolerance * expected.norm() + 1e-7, f"tensor {index}: {error}"


def differentiate_numerically(subject, floats, index, direction, step):
    ahead, behind = (
        subject.exact(
            [x + sign * step * direction if i == index else x for i, x in enumerate(floats)]
        )[0]
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


@every_case
def test_in_fp32(case, tmp_path):
    compiled = Compiled(case, tmp_path, "fp32")
    result, *gradients = on_cpu = compiled.run("cpu")

    subject = compiled.subject
    floats = [parameter.detach().double() for parameter in subject.floats]
    assert_close([result], [subject.exact(floats)[1].double()], 1e-5)
    for index, gradient in enumerate(gradients):
        for _ in range(3):
            direction = torch.randn_like(gradient)
            step = 1e-5 if case.smooth else 1e-7
            slope = differentiate_numerically(subject, floats, index, direction, step)
            assert abs((gradient * direction).sum() - slope) <= 1e-4 * gradient.norm() + 1e-6

    if HAS_GPU:
        assert_close(compiled.run("cuda"), on_cpu, 1e-5)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.kernel in NARROW_KERNELS], ids=lambda case: case.name
)
def test_in_bf16(case, tmp_path):
    """Rounding to 8 bits at a few points gives a relative error of several times 2^-9."""
    compiled = Compiled(case, tmp_path, "bf16")
    floats = [parameter.detach().double().requires_grad_() for parameter in compiled.subject.floats]
    loss, result = compiled.subject.exact(floats)
    on_cpu = compiled.run("cpu")
    assert_close(on_cpu, [result.detach(), *torch.autograd.grad(loss, floats)], 1e-2)
    if HAS_GPU:
        assert_close(compiled.run("cuda"), on_cpu, 1e-2)


def test_a_case_replays_for_the_sanitizer(tmp_path, capsys):
    with pytest.raises(SystemExit):
        replay.main([str(tmp_path)])
    result, *_ = Compiled(CASES[0], tmp_path, "fp32").run("cpu")
    replay.main([str(tmp_path), "--device=cpu"])
    assert "ran 1 programs" in capsys.readouterr().out
    assert torch.equal(load_file(tmp_path / "replayed")["result"][0].double(), result)
