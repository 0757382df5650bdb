"""Has transformers build the masks of a model's own functions by broadcasting, and not by vmap."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

from torch import Tensor
from transformers import masking_utils


def _broadcast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make_mask(*axes: Tensor) -> Tensor:
        places = masking_utils._non_vmap_expansion_sdpa(*axes)
        return function(*places).expand(*(each.shape[0] for each in axes))

    return make_mask


@contextmanager
def without_vmap() -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(patch.object(masking_utils, "_vmap_expansion_sdpa", _broadcast))
        undo.enter_context(patch.object(masking_utils, "TransformGetItemToIndex", nullcontext))
        yield
