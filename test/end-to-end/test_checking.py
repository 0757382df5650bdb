"""Before a model trains, one step of its export is compared with PyTorch's.

Most faults are planted by code that takes another branch while it is exported.
"""

import copy
import multiprocessing
import random
import subprocess

import memopt
import numpy as np
import onnx
import pytest
import torch
import transformers
from memopt.checking import by_name, cutting
from memopt.models import twins
from memopt.training import programs
from torch import nn
from torch.compiler import is_exporting
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bases import QUICK, WORDS, write_intents, write_jsonl
from models import LossOf, padded_rows, tiny_llama
from research import CLASSES, WIDTH, mlp, research_rows

AGREES = "the loss, gradients and buffers agree"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path / "cache"))


def train(model, folder, rows=None, **options):
    rows = research_rows() if rows is None else rows
    return memopt.finetune(model, rows, folder / "run", steps=1, device="cpu", **options)


def scale_in_pytorch(x, factor):
    """Scales the gradient of x, which the export does not."""
    return x if is_exporting() else x.detach() + factor * (x - x.detach())


class Classifier(nn.Module):
    """`middle` takes the module and its hidden layer."""

    def __init__(self, middle=lambda _, hidden: hidden, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.middle = middle

    def forward(self, x, y):
        return functional.cross_entropy(self.head(self.middle(self, self.first(x))), y)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.factor * gradient, None


def only_in_pytorch(change):
    return lambda module, hidden: hidden if is_exporting() else change(module, hidden)


def track_mean(module, hidden):
    module.centre.lerp_(hidden.detach().mean(0), 0.1)
    return hidden


def count_steps(module, hidden):
    module.steps = getattr(module, "steps", 0) + 1
    return hidden * module.steps


def add_root_of_zero(_, hidden):
    return hidden + (0 * hidden).sqrt() if is_exporting() else hidden


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (
            only_in_pytorch(lambda _, hidden: Scale.apply(hidden, -1)),
            "'first.weight' is -1 times PyTorch's.*2 of 4 gradients.*the backward of Scale",
        ),
        (
            lambda _, hidden: scale_in_pytorch(hidden, 1.001),
            r"'first.weight' is 0.999 times PyTorch's.*between 'first' \(Linear\) and the loss",
        ),
        (
            only_in_pytorch(lambda _, hidden: hidden.detach()),
            "'first.weight' is not zero, and PyTorch's is.*detach",
        ),
        (only_in_pytorch(track_mean), "after the step, 'centre' is zero.*does not update 'centre'"),
        (
            only_in_pytorch(lambda _, hidden: functional.dropout(hidden, 0.1)),
            "'first.weight' differs.*the loss of step 1.*draws numbers for dropout",
        ),
        (
            lambda _, hidden: functional.dropout(hidden, 0.1 if is_exporting() else 0.2),
            "'first.weight' differs.*the loss of step 1",
        ),
        (
            only_in_pytorch(lambda _, hidden: hidden * torch.rand(())),
            "'first.weight'.*draws numbers for rand",
        ),
        (
            only_in_pytorch(lambda _, hidden: hidden * np.random.rand()),
            "'first.weight'.*NumPy",
        ),
        (
            only_in_pytorch(lambda _, hidden: hidden * random.SystemRandom().random()),
            "'first.weight'.*something else each time",
        ),
        (only_in_pytorch(count_steps), "the loss of step 2.*changes the attribute 'steps'"),
        (add_root_of_zero, "'first.weight' is not finite"),
    ],
    ids="reversed slight leak buffer dropout rate rand numpy entropy counter nan".split(),  # noqa: SIM905
)
def test_a_planted_fault_stops_the_run(middle, message, tmp_path):
    model = Classifier(middle)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(memopt.MemoptError, match=f"(?s){message}"):
        train(model, tmp_path)
    assert not (tmp_path / "run").exists()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_gradient_planted_in_the_graph_stops_the_run(monkeypatch, tmp_path):
    def export_wrongly(model, batch, path):
        memopt.export(model, batch, path)
        exported = onnx.load(path, load_external_data=False)
        for node in exported.graph.node:
            if node.op_type == "StopGradient":
                node.domain, node.op_type = "", "Identity"
        path.write_bytes(exported.SerializeToString())

    monkeypatch.setattr(programs, "export", export_wrongly)
    model = Classifier(lambda _, hidden: hidden + hidden.detach())
    with pytest.raises(memopt.MemoptError, match=r"'first\.weight' is 2 times PyTorch's"):
        train(model, tmp_path)


def test_a_layer_of_zeros_hides_no_fault(tmp_path):
    model = Classifier(only_in_pytorch(lambda _, hidden: Scale.apply(hidden, 2)))
    nn.init.zeros_(model.head.weight)
    with pytest.raises(memopt.MemoptError, match=r"'first\.weight' is 0\.5 times"):
        train(model, tmp_path)


def test_frozen_layers_are_checked_where_the_run_trains_them(tmp_path):
    model = Classifier(only_in_pytorch(lambda _, hidden: Scale.apply(hidden, 2)))
    model.first.requires_grad_(False)
    with pytest.raises(memopt.MemoptError, match=r"'first\.bias' is 0\.5 times"):
        train(model, tmp_path, train=["first.bias"])
    assert not model.first.bias.requires_grad
    assert train(model, tmp_path).steps == 1


def cancel(_, hidden):
    return (hidden * 1e-3 + 100) - 100 + hidden.roll(1, 0).exp().mul(300).sin()


def take_among_ties(_, hidden):
    return hidden + hidden.gather(1, (hidden > 0).float().topk(WIDTH // 4).indices).repeat(1, 4)


def draw_for_nothing(_, hidden):
    functional.dropout(hidden, 0.3)
    torch.randn_like(hidden)
    return functional.dropout(hidden, 0.3) + torch.randn_like(hidden)


def drop_in_every_way(_, hidden):
    heads = functional.dropout1d(functional.dropout(hidden, 0.2).view(-1, 4, 4), 0.3)[:, None]
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.4)
    weights = functional.dropout((mixed @ mixed.mT).softmax(-1), 0.1)
    return functional.alpha_dropout((weights @ heads).flatten(1), 0.1, True)


@pytest.mark.parametrize(
    "middle",
    [
        # The bias before it has a gradient of zero in theory, and of rounding errors in practice.
        lambda _, hidden: functional.batch_norm(hidden + 30, None, None, training=True),
        cancel,
        take_among_ties,
        lambda _, hidden: hidden.to(torch.bfloat16).float(),
        draw_for_nothing,
        drop_in_every_way,
        lambda module, hidden: checkpoint(track_mean, module, hidden, use_reentrant=True),
    ],
    ids=["zero", "ill-conditioned", "ties", "16 bits", "unused draws", "dropout", "recomputed"],
)
def test_what_is_right_raises_no_alarm(middle, capfd, tmp_path):
    train(Classifier(middle), tmp_path)
    assert f"on 8 rows: {AGREES}" in capfd.readouterr().err


def test_a_solved_task_raises_no_alarm(capfd, tmp_path):
    class Solved(Classifier):
        def forward(self, x, y):
            labels = (x > 1).float()
            logits = self.first(x) + 28 * labels - 14
            return functional.binary_cross_entropy_with_logits(logits, labels)

    train(Solved(), tmp_path)
    assert AGREES in capfd.readouterr().err


def test_either_side_of_a_kink_is_right(capfd, tmp_path):
    class Bounded(Classifier):
        def __init__(self):
            super().__init__(lambda module, hidden: hidden * module.bound(module.gain))
            self.gain = nn.Parameter(torch.arange(float(WIDTH)))

        def bound(self, gain):
            return torch.where(gain >= 3 if is_exporting() else gain > 3, 3.0, gain)

    train(Bounded(), tmp_path)
    assert AGREES in capfd.readouterr().err


@pytest.mark.parametrize(("loss", "labels"), [("mse", torch.ones(8, 4)), ("cross-entropy", None)])
def test_a_loss_that_the_compiler_adds(loss, labels, capfd, tmp_path):
    x, y = research_rows().values()
    rows = {"input": x, "labels": y if labels is None else labels}
    train(mlp(outputs=CLASSES), tmp_path, rows, loss=loss)
    assert AGREES in capfd.readouterr().err


def test_the_module_and_the_generators_are_left_as_they_were(tmp_path):
    def remember(module, hidden):
        module.seen.append(np.random.rand())
        return functional.dropout(track_mean(module, hidden), 0.5).float()

    model = Classifier(only_in_pytorch(remember)).eval()
    model.seen, model.first.bias.grad = [], torch.ones(WIDTH)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1:3]
    with pytest.raises(memopt.MemoptError, match="would not train it as PyTorch does"):
        train(model, tmp_path)
    assert not model.training and not model.seen and not model.centre.any()
    assert model.first.bias.grad.all() and model.first.weight.grad is None
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)


@pytest.fixture
def checking_runs(monkeypatch):
    """The steps that checks have had the runtime take."""
    lines, run = [], subprocess.run

    def note(line, **options):
        lines.extend([line] * ("--no-shuffle" in line))
        return run(line, **options)

    monkeypatch.setattr(subprocess, "run", note)
    return lines


def test_the_answer_is_cached_until_pytorchs_step_changes(checking_runs, capfd, tmp_path):
    factors = []

    def middle(_, hidden):
        return Scale.apply(hidden, *factors) if factors and not is_exporting() else hidden

    for seed in range(2):
        train(Classifier(middle, seed), tmp_path / str(seed))
        assert AGREES in capfd.readouterr().err
        assert len(checking_runs) == 1 and "--device=cpu" in checking_runs[0]
    factors.append(2)
    with pytest.raises(memopt.MemoptError, match="the backward of Scale"):
        train(Classifier(middle), tmp_path)


class Tower(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.blocks, self.factor = nn.ModuleList(mlp() for _ in range(8)), factor

    def forward(self, x, y):
        x = x[:, None] * torch.linspace(0, 1, 64)[:, None]
        for block in self.blocks:
            x = x + scale_in_pytorch(block(x), self.factor)
        return x.square().mean()


def test_a_large_module_is_checked_on_fewer_rows_and_layers(monkeypatch, capfd, tmp_path):
    monkeypatch.setattr(cutting, "_PER_OPERATION", 4e-6)
    train(model := Tower(1), tmp_path / "right")
    assert f"on 4 rows, without 6 repeated layers: {AGREES}" in capfd.readouterr().err
    assert len(model.blocks) == 8
    with pytest.raises(memopt.MemoptError, match=r"the gradient of 'blocks\.0\.0\.weight'"):
        train(Tower(2), tmp_path)


@pytest.fixture
def no_time(monkeypatch):
    monkeypatch.setattr(cutting, "_MOST_SECONDS", 0)


def test_a_module_too_large_is_checked_around_a_twin(no_time, tmp_path):
    class Wrapper(LossOf):
        def forward(self, **batch):
            assert is_exporting() or self.model.config.num_hidden_layers == 2
            return scale_in_pytorch(super().forward(**batch), 0.5)

    model = Wrapper(inner := tiny_llama(num_hidden_layers=3))
    with pytest.raises(memopt.MemoptError, match=r"embed_tokens\.weight' is 2 times"):
        train(model, tmp_path, padded_rows(8, 24))
    assert model.model is inner


def test_without_a_twin_the_run_says_that_it_is_unchecked(no_time, capfd, tmp_path):
    assert train(Classifier(), tmp_path).steps == 1
    log = capfd.readouterr().err
    assert "warning: Classifier is unchecked against PyTorch: it is too large" in log
    assert AGREES not in log


def test_a_small_model_by_name_is_exported_and_checked_once(bert, checking_runs, capfd, tmp_path):
    for count in (6, 9):
        data = write_jsonl(
            tmp_path / "rows.jsonl", text=WORDS[:3] * count, label=[0.5, 2, 3] * count
        )
        memopt.finetune(bert, data, tmp_path / str(count), task="regression", **QUICK)
        log = capfd.readouterr().err
        assert f"on a small twin: {AGREES}" in log and log.count("exporting") == (count == 6)
        # One is compared with PyTorch, and a packed one with a padded one.
        assert len(checking_runs) == 3


def test_a_fault_in_a_model_by_name(bert, monkeypatch, capfd, tmp_path):
    pooler = transformers.models.bert.modeling_bert.BertPooler
    forward = pooler.forward

    def planted(self, hidden):
        return forward(self, scale_in_pytorch(hidden, 0.5))

    monkeypatch.setattr(pooler, "forward", planted)
    monkeypatch.setattr(by_name, "_FEW_WEIGHTS", 0)
    data = write_intents(tmp_path / "rows.csv", WORDS)
    with pytest.raises(memopt.MemoptError, match=r"twin of Bert.*word_embeddings.weight' is 2 t"):
        memopt.finetune(bert, data, tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()
    # The twin was exported meanwhile, by a process that has ended.
    assert capfd.readouterr().err.count("exporting") == 1
    assert not multiprocessing.active_children()


def test_an_encoder_cannot_learn_next_tokens(bert, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", text=[" ".join(WORDS[n:]) for n in range(8)])
    with pytest.raises(memopt.MemoptError, match=r"BertLMHeadModel sees later tokens.*is_decoder"):
        memopt.finetune(bert, data, tmp_path / "run", task="causal-lm", **QUICK)
    assert not (tmp_path / "run").exists()


def test_a_model_by_name_without_a_twin_is_unchecked(bert, monkeypatch, capfd, tmp_path):
    monkeypatch.setattr(twins, "_MOST_ELEMENTS", 0)
    memopt.finetune(bert, write_intents(tmp_path / "rows.csv", WORDS), tmp_path / "run", **QUICK)
    assert "is unchecked against PyTorch: no small twin of it" in capfd.readouterr().err
