"""Checks a vision-language model: that slots change nothing, and then its export as any other."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from memopt.checking.by_name import TwinCheck
from memopt.checking.comparing import list_differences
from memopt.checking.steps import Outcome, Tensors
from memopt.data.labels import IGNORED
from memopt.exporting.slotting import attach_slots
from memopt.models import slots, twins
from memopt.models.slots import GRIDS, PIXELS

# The images of the twin's rows, as heights and widths in tokens, where the model takes any.
_ROWS: list[list[tuple[int, int]]] = [[(5, 2), (2, 3)], [], [(1, 6)]]
_FEWEST_PATCHES, _WORDS = 16, 4
# A slot that leaks into a row moves a gradient far more than another order of its sums does.
_TOLERANCE = 1e-3


def _take_step(model: Any, batches: list[Tensors]) -> Outcome:
    """The mean over all their labels."""
    model.zero_grad()
    counts = torch.tensor([(batch["labels"][:, 1:] != IGNORED).sum() for batch in batches])
    losses = torch.stack([model(**batch)["loss"] for batch in batches])
    (loss := (losses * counts / counts.sum()).sum()).backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return Outcome([loss.item()], gradients, {})


@dataclass
class ImageCheck(TwinCheck):
    _batch: Tensors = field(default_factory=dict)
    _theirs: Outcome | None = None

    def _make_pieces(self, twin: Any, sizes: list[tuple[int, int]]) -> Tensors:
        """As the processor would give them for a row."""
        assert self.source.slots is not None
        if slots.IMAGES in self.rows:
            side = slots.find_merge_size(twin)
            grids = torch.tensor([(1, height * side, width * side) for height, width in sizes])
            pixels = torch.randn(int(grids.prod(1).sum()), self.rows[PIXELS].shape[2])
            return {GRIDS: grids, PIXELS: pixels}
        old, new = (_find_image_size(each.config) for each in (self.model, twin))
        pieces = {}
        for name in (name for name in self.rows if not slots.is_per_token(name)):
            piece = self.rows[name][0, :1].repeat_interleave(len(sizes), 0)
            piece = piece[..., :new, :new] if piece.shape[-2:] == (old, old) else piece
            piece = torch.randn(piece.shape) if name == PIXELS else piece
            pieces[name] = piece[None] if self.source.slots.is_nested else piece
        return pieces

    def _make_row(self, twin: Any, words: list[int], sizes: list[tuple[int, int]]) -> Tensors:
        token, tokens = twin.config.image_token_id, words[:_WORDS]
        pieces = self._make_pieces(twin, sizes) if sizes else {}
        for place, (height, width) in enumerate(sizes, 1):
            count = height * width if GRIDS in pieces else _count_tokens(twin, pieces) // len(sizes)
            tokens += [token] * count + words[place * _WORDS :][:_WORDS]
        ids = torch.tensor([tokens])
        row = {"input_ids": ids, "labels": ids.masked_fill(ids == token, IGNORED)}
        kinds = [name for name in self.rows if name.endswith(slots.KINDS)]
        return row | {name: (ids == token).long() for name in kinds} | pieces

    def _try_out(self, models: list[Any], batch: Tensors) -> None:
        assert self.source.slots is not None
        twin, words = models[0].eval(), batch["input_ids"][0].tolist()
        most = 1 + self.source.slots.has_several_images
        rows = [self._make_row(twin, words, sizes[:most]) for sizes in _ROWS]
        self._theirs = _take_step(twin, rows)
        room = len(slots.list_pieces(rows[0])[PIXELS])
        length = rows[0]["input_ids"].shape[1]
        self._batch = slots.Filler(twin, rows[0], room, length, words[0]).fill(rows)

    def _compare_slots(self, twin: Any) -> None:
        assert self._theirs is not None
        try:
            ours = _take_step(twin, [self._batch])
        # It is another library's code.
        except Exception as error:
            slots.refuse(self.source.name, f"with a fixed room for them it raises {error!r}")
        largest = max(each.norm().item() for each in self._theirs.gradients.values())
        differences = list_differences(ours, self._theirs, twin.state_dict())
        if not all(x.distance <= _TOLERANCE * (x.size + _TOLERANCE * largest) for x in differences):
            slots.refuse(self.source.name, "a fixed room for them changes its loss or gradients")

    def _make_twin(self) -> tuple[Any, Tensors]:
        assert self.source.slots is not None
        smaller = replace(self.source, config=_shrink_images(self.model.config), slots=None)
        words = {"input_ids": torch.zeros(1, _WORDS * 4, dtype=torch.long)}
        size = 1 if self._has_few_weights() else None
        try:
            (twin,), _ = twins.make_twins([smaller.build_empty(())], words, self._try_out, size)
        except twins.NoTwinError as error:
            slots.refuse(self.source.name, f"it cannot be checked against PyTorch: {error}")
        attach_slots(twin, self.source.slots)
        self._compare_slots(twin)
        return twin.train(), self._batch

    def _keep_text(self, twin: Any, batch: Tensors) -> Tensors:
        """The tokens of an image may see each other."""
        ids = batch["input_ids"]
        kinds = {name: torch.zeros_like(ids) for name in batch if name.endswith(slots.KINDS)}
        return (
            batch | kinds | {"input_ids": ids.where(ids != twin.config.image_token_id, ids[0, 0])}
        )

    def explain_failure(self) -> None:
        """That slots do not suit the model says more than the line that would not export."""
        self._make_twin()

    def _is_small(self) -> bool:
        """Its rows are never the run's own."""
        return False


def _count_tokens(twin: Any, pieces: Tensors) -> int:
    with torch.no_grad():
        features = twin.base_model.get_image_features(**pieces, return_dict=True).pooler_output
    return sum(each.shape[:-1].numel() for each in features)


def _find_image_size(config: Any) -> Any:
    return getattr(getattr(config, "vision_config", None), "image_size", None)


def _shrink_images(config: Any) -> Any:
    """Attention over thousands of patches would take most of the check's time."""
    small = copy.deepcopy(config)
    vision: Any = getattr(small, "vision_config", None)
    if all(isinstance(getattr(vision, name, None), int) for name in ("image_size", "patch_size")):
        while vision.image_size % (2 * _FEWEST_PATCHES * vision.patch_size) == 0:
            vision.image_size //= 2
    # Where this is the tower's own width, `hidden_size` is the text's, and both must shrink alike.
    if vision and "embed_dim" in vars(vision):
        vision.embed_dim = vars(vision).get("hidden_size", vision.embed_dim)
    return small
