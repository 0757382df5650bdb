"""What the tracing modes need to know of a call into PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_IN_PLACE_OPERATORS = {
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
} | {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}


def find_tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from find_tensors(branch)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The same for a function, its method and its ATen op. A property's is like `data.get`."""
        name: str = getattr(self.function, "__name__", "")
        if name in ("__get__", "__set__"):
            return f"{getattr(self.function.__self__, '__name__', '')}.{name.strip('_')}"  # type: ignore[attr-defined]
        return name.partition(".")[0]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def list_tensors(self) -> list[Tensor]:
        return list(find_tensors((self.args, self.kwargs)))

    def list_written(self) -> list[Tensor]:
        name = self.name
        if self.kwargs.get("out") is not None:
            return list(find_tensors(self.kwargs["out"]))
        if name == "embedding" and self.kwargs.get("max_norm") is not None:
            return [self.args[1]]
        if name == "instance_norm" and self.kwargs.get("use_input_stats"):
            return list(find_tensors([self.kwargs["running_mean"], self.kwargs["running_var"]]))
        is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
        if is_in_place or name in _IN_PLACE_OPERATORS or self.kwargs.get("inplace"):
            return list(find_tensors(self.argument(0, "tensor")))
        return []

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> "Call":
        def visit(tree: Any) -> Any:
            if isinstance(tree, Tensor):
                return replace(tree)
            return type(tree)(map(visit, tree)) if type(tree) in (list, tuple) else tree

        kwargs = {name: visit(each) for name, each in self.kwargs.items()}
        return Call(self.function, [visit(each) for each in self.args], kwargs)


class Mode(torch.overrides.TorchFunctionMode):
    """Sees the model's calls. Those that it makes itself go to the modes entered before it."""

    def handle(self, call: Call) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.handle(Call(function, args, kwargs or {}))
