"""Logits in chunks: the same results, and never whole."""

import math

import memopt
import pytest
import torch
from adapters import assert_agrees_with_peft, wrap
from torch.nn import functional

from models import check_gradients, export_plainly, padded_rows, tiny_llama
from tools import GRADIENT_PLAN, HAS_GPU, Run, call, compile_model, first_gradients, write_rows

CLASSES = 600


class Head(torch.nn.Module):
    def __init__(self, loss, classes=CLASSES, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, classes, bias)
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(self.head(self.body(x).tanh()), labels)


def plain(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


LOSSES = {
    "plain": plain,
    "shifted": lambda logits, labels: plain(logits[:, :-1], labels[:, 1:]),
    "classes second": lambda logits, labels: functional.cross_entropy(
        logits.transpose(1, 2), labels
    ),
    "soft cap": lambda logits, labels: plain((logits / 3).tanh() * 3, labels),
    "log of the mean": lambda logits, labels: plain(logits, labels).log(),
    "class weights": lambda logits, labels: plain(
        logits, labels, weight=torch.arange(1.0, CLASSES + 1)
    ),
    "weighted rows": lambda logits, labels: (plain(logits, labels, reduction="none") ** 2).mean(),
    "log softmax": lambda logits, labels: functional.nll_loss(
        logits.flatten(0, 1).log_softmax(-1), labels.flatten()
    ),
    "second term": lambda logits, labels: plain(logits, labels) + (logits**2).mean(),
}


def make_batch(rows, length):
    torch.manual_seed(1)
    labels = torch.randint(0, CLASSES, (rows, length))
    labels[0, : length // 2] = -100
    return {"x": torch.randn(rows, length, 8), "labels": labels}


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_in_chunks(loss, device, tmp_path):
    module, batch = Head(LOSSES[loss]), make_batch(2, 1010)
    model = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    report = check_gradients(module, batch, model, tmp_path, device)
    assert report["savings"]["chunking"] >= 1000 * CLASSES * 4


@pytest.mark.parametrize(
    ("loss", "bias", "length"),
    [
        ("plain", True, 1010),
        ("plain", False, 256),
        ("shifted", True, 300),
        ("soft cap", True, 1010),
    ],
)
def test_classes_that_a_gpu_pads_get_no_share(loss, bias, length, device, tmp_path):
    module, batch = Head(LOSSES[loss], CLASSES + 3, bias), make_batch(2, length)
    model = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    check_gradients(module, batch, model, tmp_path, device, "--target=h100", "--precision=fp32")
    call("opt", model, "-o", tmp_path / "plan.mlir", "--target=h100", "--budget=1GiB")
    assert f"x{CLASSES + 8}xbf16" in (tmp_path / "plan.mlir").read_text()


def test_a_tight_budget_takes_smaller_chunks_of_a_prime_length(tmp_path):
    module, batch = Head(plain), make_batch(1, 1531)
    model = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    report = check_gradients(module, batch, model, tmp_path, "--device=cpu", "--budget=min")
    assert report["peak_bytes"] < 1531 * CLASSES * 4 / 5


def test_logits_that_are_needed_whole_stay_whole(tmp_path):
    module = Head(lambda logits, labels: plain(logits, labels) + logits.amax(1).mean())
    batch = make_batch(1, 1200)
    model = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    assert (
        "chunking" not in check_gradients(module, batch, model, tmp_path, "--device=cpu")["savings"]
    )


@pytest.mark.parametrize(("length", "classes"), [(400, CLASSES), (367, CLASSES + 1)])
def test_a_tied_head_with_an_adapter(length, classes, device, tmp_path):
    model = tiny_llama(vocab_size=classes, tie_word_embeddings=True, num_hidden_layers=1)
    rows = padded_rows(4, length)
    batch = {name: column[:3] for name, column in rows.items()}
    memopt.export(model, batch, tmp_path / "model.onnx")
    report = check_gradients(model, batch, tmp_path / "model.onnx", tmp_path, device)
    assert report["savings"]["chunking"] > 0

    folder, program = tmp_path / "lora", tmp_path / "lora.mopt"
    wrapped = wrap(model, folder / "start", r=8, target_modules=["lm_head", "v_proj"])
    options = ("--lora-rank=8", "--lora-targets=lm_head,v_proj", "--precision=fp32")
    assert (
        compile_model(tmp_path / "model.onnx", program, *options, *GRADIENT_PLAN)["savings"][
            "chunking"
        ]
        > 0
    )
    assert_agrees_with_peft(wrapped, batch, program, folder / "start", device, "--check")
    predicting = ("--predict", "--adapter", folder / "start", device, "--check")
    ours = Run(program, write_rows(rows, folder / "rows"), folder / "run", *predicting).predictions
    torch.testing.assert_close(ours["logits"], wrapped(**rows).logits, atol=1e-4, rtol=1e-4)


class WideHead(torch.nn.Module):
    """Zero logits. The rows are a parameter, so that each row's gradient shows."""

    def __init__(self, rows, classes):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.zeros(rows, 8))
        self.head = torch.nn.Parameter(torch.randn(classes, 8))

    def forward(self, labels):
        return functional.cross_entropy(self.rows @ self.head.T, labels[0])


@pytest.mark.parametrize("chunked", [True, False])
def test_32_bit_counts(chunked, tmp_path):
    rows, classes = 33_500, 128_256
    torch.manual_seed(0)
    module, batch = WideHead(rows, classes), {"labels": torch.randint(0, classes, (1, rows))}
    model = export_plainly(module, batch, tmp_path / "model.onnx", optimize=False)
    if not chunked:
        passes = ["set-target", "simplify-graph", "derive-entries", "differentiate-loss"]
        passes += ["add-optimizer=optimizer=sgd clip=false", "decompose-composites"]
        passes += ["resolve-layouts", "fuse-regions", "share-buffers"]
        call("import", model, "-o", tmp_path / "model.mlir")
        model = tmp_path / "whole.mlir"
        call("opt", tmp_path / "model.mlir", *(f"--memopt-{name}" for name in passes), "-o", model)
    options = ("--precision=fp32", *GRADIENT_PLAN) if chunked else ()
    report = compile_model(model, tmp_path / "model.mopt", *options)
    assert (report["arena_bytes"] > 4 * rows * classes) == (not chunked)
    if not HAS_GPU:
        pytest.skip("it compiles, and only a GPU runs it")
    data = write_rows(batch, tmp_path / "rows")
    loss, gradients = first_gradients(
        tmp_path / "model.mopt", data, tmp_path / "run", module.state_dict()
    )
    assert loss == pytest.approx(math.log(classes), abs=1e-3)
    head = module.head.detach().double()
    expected = (head.mean(0) - head[batch["labels"][0]]) / rows
    for part in (slice(None), -1):
        assert (gradients["rows"][part] - expected[part]).norm() <= 1e-4 * expected[part].norm()
