"""From the smallest budget up, every plan fits, none is slower, and all train alike."""

import itertools
import random

import memopt
import pytest
import torch
import transformers
from torch.nn import functional

from levers import find_levers, plan_for
from models import (
    assert_gradients_agree,
    export_plainly,
    padded_rows,
    tiny_distilbert,
    tiny_llama,
    torch_gradients,
)
from tools import GRADIENT_PLAN, Run, call, compile_model, first_gradients, write_rows

WIDTH, HEADS = 64, 4


def sweep(model, folder, *options):
    """Plans for ten budgets, and returns each one's path and levers."""
    paths = [folder / f"{index}.mlir" for index in range(10)]
    plans = [plan_for(model, paths[0], "--budget=min", *options)]
    least, most = plans[0][0]["peak_bytes"], plan_for(model, paths[1], *options)[0]["peak_bytes"]
    assert most > 1.2 * least
    for index in range(1, 10):
        budget = int(least * (most / least) ** (index / 9) ** 1.5)
        plans.append(plan_for(model, paths[index], f"--budget={budget}", *options))
        assert plans[-1][0]["peak_bytes"] <= budget
    times = [report["step_seconds"] for report, _ in plans]
    assert all(later <= 1.01 * earlier for earlier, later in itertools.combinations(times, 2)), (
        times
    )
    return [(path, find_levers(text)) for path, (_, text) in zip(paths, plans, strict=True)]


def check_gradients(planned, module, data, expected):
    program = planned.with_suffix(".mopt")
    compile_model(planned, program)
    _, ours = first_gradients(
        program, data, planned.with_suffix(""), module.state_dict(), "--device=cpu", "--check"
    )
    assert_gradients_agree(ours, expected)


class Block(torch.nn.Module):
    """An MLP, a gated one, or attention, with a norm on either side."""

    def __init__(self, draw):
        super().__init__()
        self.kind = draw.choice(["mlp", "gated", "attention"])
        inner = 2 * WIDTH if self.kind == "attention" else draw.choice([6, 8, 12]) * WIDTH
        bias = draw.random() < 0.5
        count = {"mlp": 1, "gated": 2, "attention": 3}[self.kind]
        self.ins = torch.nn.ModuleList(torch.nn.Linear(WIDTH, inner, bias) for _ in range(count))
        self.out = torch.nn.Linear(inner, WIDTH)
        self.norms_first = draw.random() < 0.5
        self.activation = draw.choice([functional.gelu, functional.silu, torch.tanh])

    def forward(self, x):
        parts = [
            layer(functional.layer_norm(x, [WIDTH]) if self.norms_first else x)
            for layer in self.ins
        ]
        if self.kind == "attention":
            heads = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts]
            inner = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        else:
            inner = self.activation(parts[0]) * (parts[1] if self.kind == "gated" else 1)
        x = x + self.out(inner)
        return x if self.norms_first else functional.layer_norm(x, [WIDTH])


class RandomModel(torch.nn.Module):
    def __init__(self, seed, vocabulary, classes, blocks=7):
        super().__init__()
        torch.manual_seed(seed)
        draw = random.Random(seed)
        self.table = torch.nn.Embedding(vocabulary, WIDTH)
        self.blocks = torch.nn.ModuleList(Block(draw) for _ in range(blocks))
        self.skips = [
            draw.randrange(index + 1) if draw.random() < 0.3 else None for index in range(blocks)
        ]
        self.head = torch.nn.Linear(WIDTH, classes)

    def forward(self, ids, labels):
        values = [self.table(ids)]
        for block, skip in zip(self.blocks, self.skips, strict=True):
            values.append(block(values[-1] if skip is None else values[-1] + values[skip]))
        return functional.cross_entropy(self.head(values[-1]).flatten(0, 1), labels.flatten())


def export_random(seed, folder, shape, vocabulary=1000, classes=300):
    module = RandomModel(seed, vocabulary, classes)
    batch = {"ids": torch.randint(vocabulary, shape), "labels": torch.randint(classes, shape)}
    batch["labels"][0, ::3] = -100
    return module, batch, export_plainly(module, batch, folder / "model.onnx", optimize=False)


@pytest.mark.parametrize("name", ["encoder", "decoder", "random"])
def test_ten_budgets(name, tmp_path):
    if name == "random":
        module, batch, onnx = export_random(0, tmp_path, (6, 40))
    else:
        module, classes = (
            (tiny_distilbert(initializer_range=0.05), 5)
            if name == "encoder"
            else (tiny_llama(), None)
        )
        batch, onnx = padded_rows(8, 64, classes), tmp_path / "model.onnx"
        memopt.export(module, batch, onnx)
    data, (_, expected) = write_rows(batch, tmp_path / "rows"), torch_gradients(module, batch)
    for planned, _ in sweep(onnx, tmp_path, "--target=cpu", *GRADIENT_PLAN):
        check_gradients(planned, module, data, expected)


def test_random_models_on_an_h100_use_every_lever(tmp_path):
    """They are large enough to need more than a CUDA context does."""
    seen = set()
    for seed, shape, vocabulary in (
        (1, (32, 384), 200_000),
        (2, (16, 1024), 1000),
        (3, (2, 3072), 400_000),
    ):
        folder = tmp_path / str(seed)
        folder.mkdir()
        module, batch, onnx = export_random(seed, folder, shape, vocabulary)
        data, (_, expected) = write_rows(batch, folder / "rows"), torch_gradients(module, batch)
        options = ("--target=h100", "--precision=fp32")
        for planned, levers in sweep(onnx, folder, *options, *GRADIENT_PLAN):
            if not levers <= seen or planned.stem == "0":
                check_gradients(planned, module, data, expected)
                seen |= levers
        # Only AdamW has state to offload.
        if "offloaded state" not in seen:
            seen |= find_levers(plan_for(onnx, folder / "adamw.mlir", "--budget=min", *options)[1])
            compile_model(folder / "adamw.mlir", folder / "adamw.mopt")
            run = Run(
                folder / "adamw.mopt",
                data,
                folder / "adamw",
                "--device=cpu",
                "--check",
                "--steps=1",
                "--lr=1e-3",
                "--no-shuffle",
            )
            step = module.head.weight - run.weights["head.weight"]
            clear = expected["head.weight"].abs() > 1e-5
            torch.testing.assert_close(
                step[clear], 1e-3 * expected["head.weight"][clear].sign(), rtol=1e-2, atol=0
            )
    # One row cannot be split, so its layers are.
    module, batch, onnx = export_random(9, tmp_path, (1, 3072))
    options += ("--budget=min", "--host-budget=0", *GRADIENT_PLAN)
    seen |= find_levers(plan_for(onnx, tmp_path / "long.mlir", *options)[1])
    expected = torch_gradients(module, batch)[1]
    check_gradients(tmp_path / "long.mlir", module, write_rows(batch, tmp_path / "rows"), expected)
    offloads = {
        f"offloaded {what}" for what in ("activations", "state", "table", "masters", "sums")
    }
    assert seen == {"recomputation", "batch", "rows", "heads", "logits", "early updates", *offloads}


@pytest.mark.parametrize(("host", "most"), [("0", 0), ("20MiB", 20 * 2**20)])
def test_the_host_budget_holds(host, most, tmp_path):
    onnx = export_random(1, tmp_path, (2, 2048), vocabulary=50_000)[2]
    options = ("--target=h100", "--budget=min")
    free, _ = plan_for(onnx, tmp_path / "free.mlir", *options)
    capped, _ = plan_for(onnx, tmp_path / "capped.mlir", *options, f"--host-budget={host}")
    assert most / 2 <= capped["host_bytes"] <= most < free["host_bytes"]
    assert free["running_bytes"] < capped["running_bytes"]


def test_a_refusal_says_what_other_options_would_reach(tmp_path):
    model = tiny_distilbert(dim=128, n_layers=2, hidden_dim=512)
    memopt.export(model, padded_rows(2, 8, classes=5), tmp_path / "model.onnx")
    common = (tmp_path / "model.onnx", "--target=cpu")
    notes = call("opt", *common, "--budget=64KiB", status=3).splitlines()
    offers = {
        note.removeprefix("note: ").split(" would need ")[0]: note.split("(")[1].rstrip(")")
        for note in notes
        if " would need " in note
    }
    lora = "--lora-rank=16"
    others = {"--no-clip", "--gpus=2"}
    assert set(offers) == {"--optimizer=adamw8bit", lora, f"{lora} --quantize=nf4", *others}
    for flags, budget in offers.items():
        call("opt", *common, *flags.split(), budget)
        call("opt", *common, budget, status=3)


def test_state_is_not_offloaded_where_recomputing_is_faster(tmp_path):
    """The quick schedules of this model prefer 299 MiB. Release 0.1.0 planned 242, and 18.2 ms."""
    with torch.device("meta"):
        model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    memopt.export(model.train(), padded_rows(16, 512, classes=2), onnx := tmp_path / "model.onnx")
    report, text = plan_for(onnx, tmp_path / "plan.mlir", "--target=h100", "--budget=1088MiB")
    assert "offloaded state" in find_levers(text)
    assert report["step_seconds"] < 0.0182


def test_a_refusal_offers_no_quantization_that_saves_nothing(tmp_path):
    """With adapters, this model needs only what starting CUDA takes."""
    model = tiny_distilbert(dim=1024, n_layers=2, hidden_dim=4096)
    memopt.export(model, padded_rows(2, 8, classes=5), onnx := tmp_path / "model.onnx")
    said = call("opt", onnx, "--target=h100", "--host-budget=0", "--budget=530MiB", status=3)
    assert "--lora-rank=16 would need 520.00 MiB" in said
    assert "--quantize" not in said


def test_a_plan_that_only_reorders_claims_no_recomputation(tmp_path):
    memopt.export(tiny_distilbert(), padded_rows(8, 64, classes=5), onnx := tmp_path / "model.onnx")
    roomy, _ = plan_for(onnx, tmp_path / "plan.mlir", "--target=cpu")
    said = call("opt", onnx, "--target=cpu", f"--budget={roomy['peak_bytes'] - 1}")
    assert ", 0 of them recomputation" in said
    assert "of values that are computed later" in said
