"""Reads and writes safetensors a tensor at a time, which that library cannot do."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import huggingface_hub
import safetensors
import safetensors.torch
import torch
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from memopt.errors import MemoptError

WEIGHTS: str = SAFE_WEIGHTS_NAME
INDEX: str = SAFE_WEIGHTS_INDEX_NAME
_PIECE = 2**24
_TYPES: dict[str, torch.dtype] = safetensors.torch._TYPES | {"F8_E8M0": torch.float8_e8m0fnu}


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    file: Any
    is_mapped: bool

    @property
    def shape(self) -> list[int]:
        return list(self.file.get_slice(self.name).get_shape())

    @property
    def dtype(self) -> torch.dtype:
        if (code := self.file.get_slice(self.name).get_dtype()) not in _TYPES:
            raise MemoptError(f"'{self.name}' of {self.path} has the unsupported type {code}")
        return _TYPES[code]

    def describe(self) -> torch.Tensor:
        """A tensor of its shape and type, without values."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self) -> torch.Tensor:
        return self.file.get_tensor(self.name)

    def read_rows(self, rows: Iterable[int]) -> list[torch.Tensor]:
        # Without a mapping, each slice would read the whole.
        part = self.file.get_slice(self.name) if self.is_mapped else self.read()
        return [part[row : row + 1] for row in rows]


def _open(path: Path) -> tuple[Any, bool]:
    """The file, and whether it is mapped, which PyTorch cannot do to one larger than memory."""
    try:
        return safetensors.safe_open(path, "pt"), True
    except RuntimeError:
        return safetensors.safe_open(path, "pt", backend="pread"), False


def open_file(path: Path) -> dict[str, Stored]:
    try:
        file, is_mapped = _open(path)
    except safetensors.SafetensorError as error:
        raise MemoptError(f"{path} is cut short or corrupt: {error}") from error
    return {name: Stored(path, name, file, is_mapped) for name in file.keys()}  # noqa: SIM118


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


def open_folder(folder: Path) -> dict[str, Stored]:
    """As in transformers, a whole file goes before an index."""
    if (folder / WEIGHTS).exists():
        return open_file(folder / WEIGHTS)
    try:
        places = dict(json.loads((folder / INDEX).read_bytes())["weight_map"])
        if outside := [each for each in places.values() if Path(each).name != each]:
            raise ValueError(f"'{outside[0]}' does not lie beside it")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise MemoptError(f"{folder / INDEX} is not an index of shards: {error}") from error
    shards = {name: open_file(folder / name) for name in sorted(set(places.values()))}
    for name, shard in places.items():
        if name not in shards[shard]:
            raise MemoptError(f"{folder / INDEX} puts '{name}' in {shard}, which lacks it")
    return {name: shards[shard][name] for name, shard in places.items()}


def read_header(stream: IO[bytes]) -> dict[str, list[int]]:
    """The shapes of a stream's tensors, in the order in which they follow."""
    header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")) or b"{}")
    header.pop("__metadata__", None)
    return {n: header[n]["shape"] for n in sorted(header, key=lambda n: header[n]["data_offsets"])}


def read_next(stream: IO[bytes], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that the stream has in fp32."""
    tensor = torch.empty(shape, dtype=dtype)
    for piece in tensor.view(-1).split(_PIECE):
        data = bytearray(stream.read(4 * len(piece)))
        if len(data) < 4 * len(piece):
            raise EOFError
        if data:
            piece.copy_(torch.frombuffer(data, dtype=torch.float32))
    return tensor


class Put(Protocol):
    def __call__(self, name: str, tensor: torch.Tensor) -> None: ...


def _start_shard(
    file: IO[bytes], tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]
) -> dict[str, int]:
    """Writes the header, and gives each tensor's place."""
    codes = {dtype: code for code, dtype in _TYPES.items()}
    header: dict[str, Any] = {}
    end = 0
    # The widest first, so that each is aligned.
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        each = tensors[name]
        span = [end, end := end + each.nbytes]
        header[name] = {"dtype": codes[each.dtype], "shape": [*each.shape], "data_offsets": span}
    text = json.dumps({"__metadata__": {"format": "pt", **metadata}} | header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + each["data_offsets"][0] for name, each in header.items()}


@contextmanager
def write(
    folder: Path,
    tensors: Mapping[str, torch.Tensor],
    shard_bytes: int = 2**62,
    metadata: Mapping[str, str] | None = None,
) -> Iterator[Put]:
    """Gives a function that takes the values of `tensors`, in any order and any type."""
    split = huggingface_hub.split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    places: dict[str, tuple[IO[bytes], int]] = {}

    def put(name: str, tensor: torch.Tensor) -> None:
        file, offset = places.pop(name)
        assert tensor.shape == tensors[name].shape, name
        file.seek(offset)
        for piece in tensor.reshape(-1).split(_PIECE):
            file.write(piece.to(tensors[name].dtype).view(torch.uint8).numpy().data)

    with ExitStack() as files:
        for shard, names in split.filename_to_tensors.items():
            file = files.enter_context((folder / shard).open("wb"))
            starts = _start_shard(file, {name: tensors[name] for name in names}, metadata or {})
            places |= {name: (file, start) for name, start in starts.items()}
        yield put
    assert not places, list(places)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
