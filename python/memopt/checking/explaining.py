"""Words a difference between an export and PyTorch, and guesses at its cause."""

import math
from dataclasses import dataclass

import torch

from memopt.checking.comparing import Difference, Kind
from memopt.checking.pinning import Pairing
from memopt.checking.reference import Observed
from memopt.errors import MemoptError

_HEADLINE = "memopt would not train it as PyTorch does"
_EXPORT_BRANCH = "code that takes another branch while it is exported"


@dataclass(frozen=True)
class Evidence:
    model: torch.nn.Module
    differences: list[Difference]
    theirs: Observed
    pairing: Pairing
    # Whether PyTorch ran the same ops each time that it started from the same state.
    is_repeatable: bool

    def select(self, kind: Kind) -> list[Difference]:
        return [each for each in self.differences if each.kind == kind]


def _find_factor(difference: Difference) -> float | None:
    """The number that makes PyTorch's gradient ours, if there is one."""
    ours, theirs = difference.ours.double().flatten(), difference.theirs.double().flatten()
    factor = float(ours @ theirs / (theirs @ theirs))
    return factor if (ours - factor * theirs).norm() <= 1e-3 * ours.norm() else None


def _describe(difference: Difference) -> str:
    name, ours, theirs = difference.name, difference.ours, difference.theirs
    if difference.kind == Kind.LOSS:
        return f"the loss of step {name} is {ours.item():.7g}, and PyTorch's is {theirs.item():.7g}"
    is_gradient = difference.kind == Kind.GRADIENT
    subject = f"the gradient of '{name}'" if is_gradient else f"after the step, '{name}'"
    if not difference.size:
        return f"{subject} is not zero, and PyTorch's is"
    if not ours.any():
        return f"{subject} is zero, and PyTorch's is not"
    if is_gradient and (factor := _find_factor(difference)):
        return f"{subject} is {factor:.5g} times PyTorch's"
    share = 100 * difference.distance / difference.size
    return f"{subject} differs from PyTorch's" + (f" by {share:.3g}%" * math.isfinite(share))


def _name_owner(model: torch.nn.Module, tensor: str) -> str:
    path = tensor.rpartition(".")[0]
    return f"'{path}' ({type(model.get_submodule(path)).__name__})" if path else "the module"


def _list_hooked(model: torch.nn.Module) -> list[str]:
    names = [
        name or type(model).__name__
        for name, module in model.named_modules()
        if module._backward_hooks or module._backward_pre_hooks
    ]
    return names + [
        name
        for name, weight in model.named_parameters()
        if weight._backward_hooks or weight._post_accumulate_grad_hooks
    ]


def _blame_backward(evidence: Evidence) -> str:
    gradients = evidence.select(Kind.GRADIENT)
    if any(not each.size for each in gradients):
        return "the export lets a gradient through that PyTorch stops, by detach() or no_grad()"
    if functions := evidence.theirs.functions:
        return f"the export does not follow the backward of {', '.join(functions)}"
    if hooked := _list_hooked(evidence.model):
        return f"the export does not follow the gradient hook on '{hooked[0]}'"
    place = _name_owner(evidence.model, gradients[-1].name)
    return (
        f"the losses agree, so it is the backward pass between {place} and the loss: a stopped"
        f" gradient, a hook on a tensor, an op's own rule, or {_EXPORT_BRANCH}"
    )


def _guess_cause(evidence: Evidence) -> str:
    theirs, pairing = evidence.theirs, evidence.pairing
    losses, state = evidence.select(Kind.LOSS), evidence.select(Kind.STATE)
    if theirs.draws_outside_pytorch:
        return "forward draws from NumPy or `random`, and an export keeps one draw; use torch's"
    if not evidence.is_repeatable:
        return (
            "forward does something else each time, by a generator, a clock or a counter that is"
            " not PyTorch's, and an export keeps one of its runs"
        )
    is_first_loss_right = all(each.name != "1" for each in losses)
    if theirs.attributes and is_first_loss_right:
        return (
            f"forward changes the attribute '{theirs.attributes[0]}', and an export keeps its"
            " first value; hold it in a buffer, and update that in place"
        )
    if state and is_first_loss_right:
        return f"the export does not update '{state[0].name}' as forward does"
    if not losses:
        return _blame_backward(evidence)
    if pairing.only_in_pytorch:
        return f"PyTorch draws numbers for {pairing.only_in_pytorch[0]} that the export does not"
    if pairing.only_in_export:
        return f"the export draws numbers for {pairing.only_in_export[0]} that PyTorch does not"
    return f"the forward pass differs, by an option that an op lost, or by {_EXPORT_BRANCH}"


def _refuse(subject: str, lines: list[str], cause: str) -> MemoptError:
    first, *others = lines
    notes = [*others, f"likely cause: {cause}", "write that part in another way, and run again"]
    text = "\nnote: ".join([f"{subject}: {_HEADLINE}: {first}", *notes])
    return MemoptError(text)


def explain(subject: str, evidence: Evidence) -> MemoptError:
    gradients = evidence.select(Kind.GRADIENT)
    firsts = [evidence.select(kind)[:1] for kind in (Kind.GRADIENT, Kind.STATE, Kind.LOSS)]
    lines = [_describe(each) for first in firsts for each in first]
    if len(gradients) > 1:
        count = sum(weight.requires_grad for weight in evidence.model.parameters())
        last = gradients[-1].name
        lines.insert(1, f"{len(gradients)} of {count} gradients differ, the last in '{last}'")
    return _refuse(subject, lines, _guess_cause(evidence))


def explain_not_finite(subject: str, name: str) -> MemoptError:
    return _refuse(
        subject,
        [f"the gradient of '{name}' is not finite, and PyTorch's is"],
        "an op at a point where PyTorch defines it specially, such as a norm or a power of 0",
    )
