"""Times DistilBERT at 16 x 512 in memopt and in PyTorch, with the driver's memory figure.

Both sides use bf16 compute, fp32 parameters, default dropout, clipping and AdamW. Every row has
padding, so neither can drop the mask.
"""

import json
import sys
import tempfile
from pathlib import Path

import memopt
import torch
import transformers

from measuring import make_parser, name_budgets, time_memopt, time_peer, time_steps
from tools import write_rows

STEPS, WARM_UP, ROWS, LENGTH = 200, 20, 16, 512
LORA = ["--lora-rank=8", "--lora-targets=q_lin,k_lin,v_lin,out_lin", "--train=*classifier.*"]
TUNINGS = {
    "full": [],
    "lora": LORA,
    "int8": [*LORA, "--quantize=int8"],
    "nf4": [*LORA, "--quantize=nf4"],
}


def make_batch(rows):
    torch.manual_seed(0)
    mask = torch.arange(LENGTH) < torch.randint(LENGTH - 32, LENGTH, (rows, 1))
    return {
        "input_ids": torch.randint(2, 30522, (rows, LENGTH)) * mask,
        "attention_mask": mask.long(),
        "labels": torch.randint(0, 2, (rows,)),
    }


def main():
    parser = make_parser(__doc__, ["3GiB", "2GiB", "min"], ["eager", "default", "reduce-overhead"])
    parser.add_argument("--tunings", nargs="*", default=["full"], choices=TUNINGS)
    arguments = parser.parse_args()
    batch = make_batch(ROWS)
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    if mode := arguments.time_pytorch:
        forward = model.cuda() if mode == "eager" else torch.compile(model.cuda(), mode=mode)
        print(json.dumps(time_steps(model, forward, batch, STEPS, WARM_UP)))
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        memopt.export(model, batch, folder / "model.onnx")
        write_rows(batch, folder / "rows.safetensors")
        for tuning in arguments.tunings:
            for budget in arguments.budgets:
                plan = (*name_budgets(budget, arguments.host_budget), *TUNINGS[tuning])
                time_memopt(f"{tuning} {budget}", folder, plan, STEPS, WARM_UP)
    for mode in arguments.peers:
        time_peer(mode, [sys.executable, __file__])


if __name__ == "__main__":
    main()
