"""Answers `if tensor:` in the cases where one traced graph can stand for both answers."""

import dis
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call, Mode
from memopt.exporting.refusals import RefusalError, list_callers
from memopt.exporting.state import restoring

# Whether each comparison of a draw with a rate holds for small draws.
_BELOW = {"lt": True, "le": True, "gt": False, "ge": False}


def _find_passing_answer(frame: FrameType, skipped: Collection[str] = ("TO_BOOL",)) -> bool | None:
    """Where one answer leads straight to `raise`, as in a check of the input, the other."""
    code = list(dis.get_instructions(frame.f_code))

    def raises(start: int) -> bool:
        names = (each.opname for each in code if each.offset >= start)
        ends = (name for name in names if any(x in name for x in ("JUMP", "RETURN", "RAISE")))
        return next(ends, None) == "RAISE_VARARGS"

    jump = next(x for x in code if x.offset >= frame.f_lasti and x.opname not in skipped)
    if not jump.opname.startswith("POP_JUMP"):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if raises(jump.offset + 1):
        return jumps_if
    return not jumps_if if raises(jump.argval) else None


def _find_asker() -> FrameType:
    ours = ("handle", "__torch_function__", "run", "_answer", "_find_asker")
    return next(each for each, _ in reversed(list_callers()) if each.f_code.co_name not in ours)


def _is_layerdrop(frame: FrameType) -> bool:
    is_ours = frame.f_globals.get("__name__", "").startswith("transformers.")
    return is_ours and any(name.endswith("layerdrop") for name in frame.f_code.co_names)


def _runs_both_ways(module: torch.nn.Module) -> bool:
    """Rotary embeddings that depend on the length, and I-BERT's trackers of a range."""
    kinds = str(getattr(module, "rope_type", ""))
    return "dynamic" in kinds or "longrope" in kinds or hasattr(module, "act_range_momentum")


class Branches(Mode):
    """Checks of the input pass. LayerDrop and rope run both ways, and select a result."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = WeakIdKeyDictionary()
        # By each comparison of a draw with a rate: the rate, and its answer for small draws.
        self._chances = WeakIdKeyDictionary()
        # Whether the next layer is dropped, and that layer once it has started.
        self._drops: Tensor | None = None
        self._layer: torch.nn.Module | None = None
        # While a module runs both ways: the answers to give, and the tests that it made.
        self._script: tuple[list[bool], list[Tensor]] | None = None

    @contextmanager
    def intercept(self, model: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as undo:
            for module in filter(_runs_both_ways, model.modules()):
                both_ways = partial(self._select_way, module, module.forward)
                undo.enter_context(patch.object(module, "forward", both_ways))
            hooks = torch.nn.modules.module
            undo.enter_context(hooks.register_module_forward_pre_hook(self._start_layer))
            undo.enter_context(
                hooks.register_module_forward_hook(self._end_layer, with_kwargs=True)
            )
            yield

    def handle(self, call: Call) -> Any:
        name = call.name
        if name == "__bool__" and getattr(call.args[0], "constant", True) is None:
            return self._answer(call.args[0])
        if name == "item" and call.args[0].dtype == torch.bool:
            answer = _find_passing_answer(_find_asker(), ("TO_BOOL", "PRECALL", "CALL"))
            if answer is not None:
                return answer
        result = call.run()
        if name == "rand":
            self._draws[result] = True
        elif name.strip("_") in _BELOW and len(call.args) == 2:
            draw, rate = call.args
            if draw in self._draws and isinstance(rate, int | float):
                self._chances[result] = (rate, _BELOW[name.strip("_")])
        for tensor in call.list_written():
            self._draws.pop(tensor, None)
        return result

    def _answer(self, test: Tensor) -> bool:
        frame = _find_asker()
        if test in self._chances:
            rate, if_small = self._chances[test]
            if not 0 < rate < 1:
                return bool(if_small == (rate >= 1))
            if _is_layerdrop(frame):
                self._drops = test if if_small else ~test
                return not if_small
        if (answer := _find_passing_answer(frame)) is not None:
            return answer
        if self._script:
            answers, tests = self._script
            tests.append(test)
            return len(tests) <= len(answers) and answers[len(tests) - 1]
        raise RefusalError(
            "it branches on the value of a tensor, and every step must run the same operations",
            "compute both cases, and choose with torch.where",
        )

    def _start_layer(self, module: torch.nn.Module, _: Any) -> None:
        if self._drops is not None and self._layer is None:
            self._layer = module

    def _end_layer(self, module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        if module is not self._layer:
            return None
        drops, self._drops, self._layer = self._drops, None, None
        given = args[0] if args else kwargs.get("hidden_states")
        made = result[0] if isinstance(result, tuple) else result
        if not all(isinstance(each, Tensor) for each in (given, made)) or given.shape != made.shape:
            raise RefusalError(
                "LayerDrop skips a layer that changes the shape", "set the config's layerdrop to 0"
            )
        chosen = torch.where(drops, given, made)
        return (chosen, *result[1:]) if isinstance(result, tuple) else chosen

    def _select_way(
        self, module: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        result, buffers = self._run_both_ways(module, forward, [], *args, **kwargs)
        module._buffers.update(buffers)
        return result

    def _run_both_ways(
        self,
        module: torch.nn.Module,
        forward: Callable[..., Any],
        answers: list[bool],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The result, and those buffers that a checkpoint holds."""

        def select(one: Any, other: Any) -> Any:
            return one if one is other else torch.where(tests[len(answers)], one, other)

        tests: list[Tensor] = []
        with restoring(module), patch.object(self, "_script", (answers, tests)):
            result = forward(*args, **kwargs)
            unsaved = module._non_persistent_buffers_set
            buffers = {name: x for name, x in module._buffers.items() if name not in unsaved}
        if len(tests) == len(answers):
            return result, buffers
        ways = [
            self._run_both_ways(module, forward, [*answers, answer], *args, **kwargs)
            for answer in (True, False)
        ]
        return torch.utils._pytree.tree_map(select, *ways)
