"""Compares memopt with PyTorch on the same weights and batch, without dropout.

The model is a shallow copy of the workload's: it has the same kernels at the same shapes, and takes
seconds even for Llama. With random weights, a first loss is near the same value whatever the model
computes, so the gradient's norm and the loss after one update must agree too.
"""

import tempfile
from pathlib import Path

import experts
import peers
import torch
from preparing import make_program

from tools import Run, write_rows

# For bf16. A loss may be off by the first, and any change or norm by that share of itself.
ABSOLUTE, RELATIVE = 0.01, 0.05
# What is left of those in fp32.
FP32_SHARE = 0.02
# fp16 skips up to 16 steps while it looks for its loss scale.
STEPS_IN_FP16 = 20


def _round_layers(model, encoding):
    """For a peer that has no quantized layers: it computes with what memopt will decode."""
    from adapters import round_trip

    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data.copy_(round_trip(layer.weight.data, encoding))
    for stack in experts.find_stacks(model).values():
        stack.data.copy_(round_trip(stack.data, encoding))


def _make_peer(workload, device, folder):
    """Returns it with the options that give memopt-run its weights."""
    model = peers.make_base(workload, device)
    state = experts.draw_mxfp4(model) if workload.ships_mxfp4 else model.state_dict()
    options = ["--weights", write_rows(state, folder / "weights.safetensors")]
    if not (lora := workload.lora):
        return model, options
    if lora.quantize and not workload.bitsandbytes:
        _round_layers(model, lora.quantize)
    model = peers.add_adapters(model, lora)
    # B at zero would leave A untested.
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model, [*options, "--adapter", folder / "adapter"]


def _compare_training(ours, theirs):
    """Each quantity's name, our value, the peer's, and the difference that bf16 explains."""
    start = next(index for index, step in enumerate(ours) if not step.get("skipped"))
    (first, second), norm = (step["loss"] for step in theirs), theirs[0]["grad_norm"]
    moved = abs(second - first)
    return [
        ("first loss", ours[start]["loss"], first, ABSOLUTE),
        ("gradient norm", ours[start]["grad_norm"], norm, RELATIVE * norm),
        ("second loss", ours[start + 1]["loss"], second, ABSOLUTE + 2 * RELATIVE * moved),
    ]


def _compare_logits(ours, theirs):
    worst = (ours - theirs).abs().argmax()
    values = (logits.flatten()[worst].item() for logits in (ours, theirs))
    return [("worst logit", *values, ABSOLUTE + RELATIVE * theirs.abs().max().item())]


def _judge(compared, share):
    said, is_wrong = [], False
    for what, ours, theirs, allowed in compared:
        agrees = ours is not None and abs(ours - theirs) <= share * allowed
        is_wrong |= not agrees
        value = "not finite" if ours is None else f"{ours:.5g}"
        said.append(f"{'' if agrees else 'wrong '}{what} {value} against {theirs:.5g}")
    return {"error" if is_wrong else "remark": ", ".join(said)}


def prepare_check(workload, machine):
    return {"program": make_program(workload.make_shallow(), machine)}


def check(workload, machine):
    workload, device = workload.make_shallow(), machine.device
    program = make_program(workload, machine)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, weights = _make_peer(workload, device, folder)
        batch = peers.load_batch(workload, device)
        start = (program, write_rows(batch, folder / "rows"), folder / "run", f"--device={device}")
        if workload.trains:
            steps = STEPS_IN_FP16 if machine.imitates else 2
            recipe = (f"--steps={steps}", f"--lr={peers.RATE}", "--schedule=constant")
            ours = Run(*start, *weights, *recipe).metrics
            # Autocast may give cuDNN's LSTM fp16, in which gradients this small underflow.
            theirs = peers.train(model, batch, device, is_exact=workload.family.is_recurrent)
            compared = _compare_training(ours, [next(theirs), next(theirs)])
        else:
            ours = Run(*start, *weights, "--predict").predictions["logits"]
            compared = _compare_logits(ours, peers.predict(model, batch))
    return _judge(compared, FP32_SHARE if machine.target == "cpu" else 1)
