"""Times QLoRA on Llama-3-8B with random weights, in memopt and in PyTorch.

Both sides have NF4 with double quantization, rank 16 on all seven projections, bf16 compute, fp32
adapters, clipping and AdamW. The peers need bitsandbytes and liger-kernel.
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

STEPS, WARM_UP = 7, 2
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def make_config(layers=32):
    return transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rope_theta=500000.0,
        rms_norm_eps=1e-5,
        use_cache=False,
    )


def make_batch(length, seed=0):
    ids = torch.randint(0, 128256, (1, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def make_peer(mode):
    """Each layer is quantized as it is made, so that loading does not set the peak."""
    import bitsandbytes
    import peft

    if mode == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(make_config(), dtype=torch.bfloat16)
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in PROJECTIONS:
            layer = bitsandbytes.nn.Linear4bit(
                *(module.in_features, module.out_features, False, torch.bfloat16),
                quant_type="nf4",
                device="meta",
            )
            values = torch.empty_like(module.weight, device="cuda").normal_(std=0.02)
            layer.weight = bitsandbytes.nn.Params4bit(values, quant_type="nf4", module=layer)
            model.set_submodule(name, layer.to("cuda"))
        elif not list(module.children()):
            model._init_weights(module.to_empty(device="cuda"))
    model.is_loaded_in_4bit = True
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules=PROJECTIONS)
    return peft.get_peft_model(model, config)


def main():
    parser = make_parser(__doc__, ["16GiB"], ["checkpointing", "liger"])
    parser.add_argument("--length", type=int, default=4096)
    arguments = parser.parse_args()
    batch = make_batch(arguments.length)
    if arguments.time_pytorch:
        model = make_peer(arguments.time_pytorch)
        print(json.dumps(time_steps(model, model, batch, STEPS, WARM_UP)))
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.budgets:
            with torch.device("meta"):
                model = transformers.LlamaForCausalLM(make_config())
            memopt.export(model, batch, folder / "model.onnx")
            write_rows(batch, folder / "rows.safetensors")
        for budget in arguments.budgets:
            plan = (
                *name_budgets(budget, arguments.host_budget),
                "--lora-rank=16",
                "--quantize=nf4",
            )
            time_memopt(budget, folder, plan, STEPS, WARM_UP, "--weights=random")
    for mode in arguments.peers:
        time_peer(mode, [sys.executable, __file__, f"--length={arguments.length}"])


if __name__ == "__main__":
    main()
