"""Reads a checkpoint into the page cache while its model is exported and compiled."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub

from memopt.models.pretrained import Pretrained

_PIECE_BYTES = 16 * 2**20


def _list_shards(source: Pretrained) -> list[Path]:
    """Those that are on this machine already."""
    folder = Path(source.name)
    if not folder.is_dir():
        config = huggingface_hub.try_to_load_from_cache(
            source.name, "config.json", revision=source.revision
        )
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return sorted(folder.glob("model*.safetensors"))


def _read(shards: list[Path], is_over: threading.Event) -> None:
    # Beyond this, the last pages would push out the first.
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    piece = bytearray(_PIECE_BYTES)
    for shard in shards:
        # Loading names a file that cannot be read.
        with suppress(OSError), shard.open("rb", buffering=0) as file:
            while room > 0 and not is_over.is_set() and (count := file.readinto(piece)):
                room -= count


@contextmanager
def prefetch(source: Pretrained) -> Iterator[None]:
    is_over = threading.Event()
    reader = threading.Thread(target=_read, args=(_list_shards(source), is_over))
    reader.start()
    try:
        yield
    finally:
        is_over.set()
        reader.join()
