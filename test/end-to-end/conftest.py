import logging
from dataclasses import dataclass
from pathlib import Path

import memopt
import pytest
import torch
import transformers

from bases import CHAT, ENCODER, SMALL, save_base
from models import export_plainly, padded_rows, take, tiny_distilbert, tiny_llama
from networks import Perceptron, point_rows
from tools import HAS_GPU, compile_model, write_rows

ON_GPU = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return f"--device={request.param}"


@dataclass
class Exported:
    model: torch.nn.Module
    rows: dict
    onnx: Path
    data: Path

    @property
    def program(self):
        return self.onnx.with_suffix(".mopt")


def export_classifier(folder, dropout):
    model, rows = tiny_distilbert(dropout), padded_rows(22, 32, classes=5)
    memopt.export(model, take(rows, 0, 4), folder / "model.onnx")
    return Exported(model, rows, folder / "model.onnx", write_rows(rows, folder / "rows"))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """A small DistilBERT without dropout, at 4 x 32, and 22 rows for it."""
    return export_classifier(tmp_path_factory.mktemp("classifier"), dropout=0.0)


@pytest.fixture(scope="session")
def noisy_classifier(tmp_path_factory):
    """The same, with half of everything dropped."""
    return export_classifier(tmp_path_factory.mktemp("noisy"), dropout=0.5)


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    """A small Llama with grouped queries, at 4 x 24, and 10 rows for it."""
    folder = tmp_path_factory.mktemp("decoder")
    model, rows = tiny_llama(), padded_rows(10, 24)
    memopt.export(model, take(rows, 0, 4), folder / "model.onnx")
    return Exported(model, rows, folder / "model.onnx", write_rows(rows, folder / "rows"))


@pytest.fixture(scope="session")
def perceptron(tmp_path_factory):
    """At a batch of 4, with 22 rows. Its program for the CPU is `model.mopt`, beside the ONNX."""
    folder = tmp_path_factory.mktemp("perceptron")
    torch.manual_seed(0)
    model, rows = Perceptron(), point_rows(22)
    export_plainly(model, take(rows, 0, 4), folder / "model.onnx", dynamo=False)
    compile_model(folder / "model.onnx", folder / "model.mopt", "--target=cpu")
    return Exported(model, rows, folder / "model.onnx", write_rows(rows, folder / "rows"))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "memopt-cache"
    monkeypatch.setenv("MEMOPT_CACHE", str(folder))
    return folder


@pytest.fixture
def warned(caplog, monkeypatch):
    """What transformers logs, whatever earlier tests have silenced or heard once."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")
    logging.Logger.warning_once.cache_clear()
    return caplog


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    config = transformers.BertConfig(intermediate_size=48, initializer_range=0.2, **SMALL)
    return save_base(tmp_path_factory.mktemp("bert"), transformers.AutoModel, config, ENCODER)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    config = transformers.LlamaConfig(
        vocab_size=49152, intermediate_size=48, initializer_range=0.2, **SMALL
    )
    folder = tmp_path_factory.mktemp("llama")
    return save_base(folder, transformers.AutoModelForCausalLM, config, CHAT)
