"""Small models and batches, and what PyTorch makes of them."""

import csv
import statistics

import pytest
import torch
import transformers

from tools import DATA, GRADIENT_PLAN, compile_model, first_gradients, write_rows

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 97


def tiny_distilbert(dropout=0.0, **options):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        **{"vocab_size": VOCABULARY, "dim": 32, "n_layers": 3, "n_heads": 2, "hidden_dim": 128}
        | {"max_position_embeddings": 96, "num_labels": 5, "initializer_range": 0.2}
        | dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout)
        | options
    )
    return unsettle(transformers.DistilBertForSequenceClassification(config))


def tiny_llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 80}
        | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"use_cache": False, "initializer_range": 0.1}
        | options
    )
    return unsettle(transformers.LlamaForCausalLM(config))


def unsettle(model):
    """Biases at zero and scales at one would hide mistakes, and exporters merge equal tensors."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def padded_rows(rows, length, classes=None, seed=0):
    """Rows padded on the right, on the left and with holes, in turn."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0::4, length * 2 // 3 :] = 0
    mask[1::4, : length // 3] = 0
    mask[2::4, 1::3] = 0
    if classes:
        labels = torch.randint(0, classes, (rows,), generator=generator)
    else:
        labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def take(rows, start, count):
    return {name: column[start : start + count] for name, column in rows.items()}


class LossOf(torch.nn.Module):
    """The wrapper that users write for torch.onnx.export; it prefixes names with `model.`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss


def export_plainly(module, batch, path, **options):
    if options.get("dynamo") is False:
        legacy = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
        options = legacy | options
    torch.onnx.export(
        module.train(),
        tuple(batch.values()),
        path,
        input_names=list(batch),
        verbose=False,
        **options,
    )
    return path


def torch_gradients(module, batch):
    module.zero_grad()
    result = module(**batch)
    loss = getattr(result, "loss", result)
    loss.backward()
    return loss.item(), {
        name: p.grad for name, p in module.named_parameters(remove_duplicate=False)
    }


def assert_gradients_agree(ours, theirs):
    unused = {name for name, gradient in theirs.items() if gradient is None}
    assert not any(ours[name].any() for name in unused & ours.keys())
    ours, theirs = ({n: g for n, g in side.items() if n not in unused} for side in (ours, theirs))
    # A tied weight has two names in PyTorch, and is exported under one.
    assert sorted(id(theirs[name]) for name in ours) == sorted(set(map(id, theirs.values())))
    shares = {
        name: ((gradient - theirs[name]).norm() / (1e-4 * theirs[name].norm() + 1e-7)).item()
        for name, gradient in ours.items()
    }
    wrong = {name: share for name, share in shares.items() if not share <= 1}
    assert not wrong, wrong
    print("largest gradient error, as a share of the tolerance:", max(shares.values()))


def check_gradients(module, batch, model, folder, device, *options):
    program = folder / "gradients.mopt"
    target = "--target=cpu" if device == "--device=cpu" else "--precision=fp32"
    report = compile_model(model, program, target, *GRADIENT_PLAN, *options)
    data = write_rows(batch, folder / "batch")
    loss, ours = first_gradients(
        program, data, folder / "gradients", module.state_dict(), device, "--check"
    )
    for name, _ in module.named_buffers():
        if "running" in name:
            ours.pop(name)
        elif name in ours:
            assert not ours.pop(name).any(), f"the buffer {name} was trained"
    expected_loss, theirs = torch_gradients(module, batch)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_gradients_agree(ours, theirs)
    return report


def check_bf16_error(module, batches, model, folder, device):
    """Against PyTorch's fp32, our median error is at most 1.5 times that of its autocast."""
    program = folder / "bf16.mopt"
    target = ["--target=cpu"] if device == "--device=cpu" else []
    compile_model(model, program, "--precision=bf16", *target, *GRADIENT_PLAN)
    errors = {"ours": [], "theirs": []}
    for index, batch in enumerate(batches):
        _, exact = torch_gradients(module, batch)
        with torch.autocast("cpu", torch.bfloat16):
            _, theirs = torch_gradients(module, batch)
        data = write_rows(batch, folder / "batch")
        _, ours = first_gradients(program, data, folder / str(index), module.state_dict(), device)
        for side, gradients in (("ours", ours), ("theirs", theirs)):
            errors[side] += [
                (gradients[name] - exact[name]).norm() / exact[name].norm()
                for name in ours
                if exact.get(name) is not None and exact[name].any()
            ]
    print("median errors:", {side: float(statistics.median(x)) for side, x in errors.items()})
    assert all(error.isfinite() for error in errors["ours"])
    assert statistics.median(errors["ours"]) <= 1.5 * statistics.median(errors["theirs"])


def train_in_pytorch(model, batches, optimizer, schedule=None):
    losses = []
    for batch in batches:
        losses.append(torch_gradients(model, batch)[0])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if schedule:
            schedule.step()
    return losses


def read_banking77(tokenizer, split, length):
    def read(name):
        with (DATA / "banking77" / f"{name}.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    intents = sorted({row["category"] for row in read("train")})
    rows = read(split)
    tokens = tokenizer(
        [row["text"] for row in rows],
        padding="max_length",
        truncation=True,
        max_length=length,
        return_tensors="pt",
    )
    return {
        "input_ids": tokens["input_ids"],
        "attention_mask": tokens["attention_mask"],
        "labels": torch.tensor([intents.index(row["category"]) for row in rows]),
    }
