"""Swaps those layers of transformers that loop over their data for forms that can be traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch

from memopt.exporting import expert_loops, indexers

_FORWARDS = expert_loops.FORWARDS | indexers.FORWARDS


@contextmanager
def unlooped(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, these layers can only be traced."""
    with ExitStack() as undo:
        for module in model.modules():
            kind = type(module)
            if kind.__module__.startswith("transformers.") and kind.__name__ in _FORWARDS:
                forward = partial(_FORWARDS[kind.__name__], module)
                undo.enter_context(patch.object(module, "forward", forward))
        yield
