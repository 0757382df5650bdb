"""The C API of memopt.h, for ctypes."""

import ctypes as c
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from memopt import binaries
from memopt.errors import DoesNotFitError, MemoptError, OverBudgetError, Shortfall

Arrays = Mapping[str, np.ndarray]
DEVICES = {None: 0, "cpu": 1, "cuda": 2}


def _declare(**fields: Any) -> Any:
    """A struct that starts with its size."""

    class Struct(c.Structure):
        _fields_ = (("size", c.c_size_t), *fields.items())

        def __init__(self, **values: Any) -> None:
            super().__init__(size=c.sizeof(self), **values)

    return Struct


_INT, _LONG, _REAL, _TEXT, _POINTER = c.c_int, c.c_int64, c.c_double, c.c_char_p, c.c_void_p
Tensor = _declare(name=_TEXT, dtype=_TEXT, rank=_LONG, shape=c.POINTER(_LONG), data=_POINTER)
Options = _declare(
    device=_INT, check=_INT, weights=_TEXT, seed=c.c_uint64, adapter=_TEXT, rendezvous=_TEXT,
    starts_ranks=_INT, rank=_LONG, budget_bytes=_LONG,
)  # fmt: skip
Job = _declare(ranks=_LONG, started_ranks=_LONG, rank=_LONG)
Info = _declare(
    device_name=_TEXT, batch_rows=_LONG, steps_done=_LONG, arena_bytes=_LONG, peak_bytes=_LONG,
    budget_bytes=_LONG, device_bytes=_LONG, device_bytes_estimated=_INT, has_adapter=_INT,
    host_peak_bytes=_LONG,
)  # fmt: skip
Host = _declare(spare_bytes=_LONG, caller_bytes=_LONG)
_Shortfall = _declare(**dict.fromkeys(Shortfall._fields, _LONG))
Step = _declare(
    learning_rate=_REAL, weight_decay=_REAL, keep_order=_INT, wants_stop=_INT, profiles=_INT,
    next=_POINTER,
)  # fmt: skip
Result = _declare(
    loss=_REAL, label_count=_REAL, gradient_norm=_REAL, skipped=_INT, stops=_INT, tokens=_LONG,
    hits=_REAL, scored_labels=_REAL, peak_seconds=_REAL,
)  # fmt: skip


@functools.cache
def load() -> c.CDLL:
    binaries.offer_cuda_libraries()
    library = c.CDLL(str(binaries.find_library()))
    library.memopt_last_error.restype = library.memopt_next_warning.restype = _TEXT
    return library


def call(function: str, *arguments: object) -> None:
    if status := getattr(load(), f"memopt_{function}")(*arguments):
        message = load().memopt_last_error().decode(errors="replace")
        load().memopt_last_shortfall(c.byref(sizes := _Shortfall()))
        if sizes.needed:
            error = OverBudgetError(message)
            error.shortfall = Shortfall(*(getattr(sizes, name) for name in Shortfall._fields))
            raise error
        raise (DoesNotFitError if status == binaries.DOES_NOT_FIT else MemoptError)(message)


def name_file(kind: str) -> str:
    return (_TEXT.in_dll(load(), f"memopt_{kind}_file").value or b"").decode()


def count_rows(batch: Mapping[str, Any]) -> int:
    return next((len(each) for each in batch.values() if each.ndim), 1)


def describe_array(name: str, array: np.ndarray) -> Any:
    """The array must be dense, and outlive the description."""
    kind = array.dtype.kind.upper()
    dtype = "BOOL" if kind == "B" else f"{kind}{8 * array.itemsize}"
    shape, data = (_LONG * array.ndim)(*array.shape), array.ctypes.data
    return Tensor(name=name.encode(), dtype=dtype.encode(), rank=array.ndim, shape=shape, data=data)


def list_variables(program: Path) -> list[dict[str, Any]]:
    call("describe_program", os.fsencode(program), c.byref(text := c.c_char_p()))
    return list(json.loads(text.value or b"")["variables"])


def find_rank(gpus: int) -> int | None:
    """None unless a launcher started this among others. A run on one GPU is always alone."""
    if gpus == 1:
        return None
    call("get_job", None, c.byref(job := Job()))
    return int(job.rank) if job.started_ranks > 1 else None


def shuffle_rows(seed: int, epoch: int, count: int) -> np.ndarray:
    order: np.ndarray = np.empty(count, np.int64)
    call("shuffle_rows", c.c_uint64(seed), _LONG(epoch), _LONG(count), _POINTER(order.ctypes.data))
    return order
