"""Each small module from research agrees with PyTorch, or is refused by name."""

import memopt
import pytest
import torch

from research import MODULES, GradientPenalty, research_rows

pytestmark = pytest.mark.usefixtures("cache")


def train(kind, folder):
    torch.manual_seed(0)
    return memopt.finetune(kind(), research_rows(), folder / "run", steps=2, device="cpu")


@pytest.mark.parametrize("kind", [each for each in MODULES if each is not GradientPenalty])
def test_it_agrees(kind, capfd, tmp_path):
    assert train(kind, tmp_path).steps == 2
    assert "on 8 rows: the loss, gradients and buffers agree" in capfd.readouterr().err


def test_a_gradient_of_a_gradient_is_refused(tmp_path):
    with pytest.raises(memopt.MemoptError, match=r"(?s)GradientPenalty.*torch\.autograd\.grad"):
        train(GradientPenalty, tmp_path)
