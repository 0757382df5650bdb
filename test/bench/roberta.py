"""Times RoBERTa-large at 512 tokens in memopt and in PyTorch, as distilbert.py does DistilBERT."""

import json
import sys
import tempfile
from pathlib import Path

import memopt
import torch
import transformers

from distilbert import make_batch
from measuring import make_parser, name_budgets, time_memopt, time_peer, time_steps
from tools import write_rows

STEPS, WARM_UP = 30, 5


def make_model():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    tables = {"vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1}
    config = transformers.RobertaConfig(num_hidden_layers=24, **sizes, **tables)
    return transformers.RobertaForSequenceClassification(config)


def main():
    parser = make_parser(__doc__, ["12GiB", "6GiB", "4.5GiB"], ["eager", "checkpointing"])
    parser.add_argument("--rows", type=int, default=16)
    arguments = parser.parse_args()
    batch = make_batch(arguments.rows)
    if arguments.time_pytorch:
        model = make_model().cuda()
        if arguments.time_pytorch == "checkpointing":
            model.gradient_checkpointing_enable()
        print(json.dumps(time_steps(model, model, batch, STEPS, WARM_UP)))
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with torch.device("meta"):
            model = make_model()
        memopt.export(model, batch, folder / "model.onnx")
        write_rows(batch, folder / "rows.safetensors")
        for budget in arguments.budgets:
            plan = name_budgets(budget, arguments.host_budget)
            time_memopt(budget, folder, plan, STEPS, WARM_UP, "--weights=random")
    for mode in arguments.peers:
        time_peer(mode, [sys.executable, __file__, f"--rows={arguments.rows}"])


if __name__ == "__main__":
    main()
