"""Refuses to train a model on next tokens if it can see them."""

from typing import Any

import torch

from memopt.checking.borrowing import borrow
from memopt.checking.comparing import TOLERANCE
from memopt.checking.reference import building_causal_masks
from memopt.checking.steps import Tensors
from memopt.errors import MemoptError


def require(twin: Any, batch: Tensors) -> None:
    """Such a model would also read the padding, since a causal task gives it no mask."""
    tokens, logits = batch["input_ids"], []
    middle = (tokens.shape[1] + 1) // 2
    for given in (tokens, torch.cat([tokens[:, :middle], tokens[:, middle:].roll(1, 0)], 1)):
        with borrow(twin) as loan, torch.no_grad(), building_causal_masks():
            loan.load(loan.values)
            torch.default_generator.manual_seed(0)
            logits.append(twin.eval()(**batch | {"input_ids": given})["logits"][:, :middle])
    if (logits[0] - logits[1]).norm() > TOLERANCE * logits[0].norm():
        can_decode = getattr(twin.config, "is_decoder", None) is False
        raise MemoptError(
            f"{type(twin).__name__} sees later tokens, so it cannot learn to predict them; "
            + 'set "is_decoder" in its config.json, or ' * can_decode
            + "give it another --task"
        )
