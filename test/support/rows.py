"""Shows what `memopt finetune` would train on, without compiling anything."""

import json
from dataclasses import replace

import numpy as np
import tokenizers
import torch
import transformers
from memopt.data import batching, preparing

from bases import QUICK

IGNORED = -100


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def pad_whole(rows, epoch=0):
    return {
        name: torch.as_tensor(each) for name, each in rows.take(np.arange(len(rows)), epoch).items()
    }


def prepare(model, *paths, **options):
    """With each set of rows padded whole."""
    prepared = preparing.prepare(str(model), paths, QUICK | {"seed": 0} | options)
    return replace(prepared, sets=list(map(pad_whole, prepared.sets)))


def unpad(prepared, *names):
    """For each row that trains, its values under each name."""
    rows = prepared.sets[0]
    return [
        tuple(rows[name][row, :length].tolist() for name in names)
        for row, length in enumerate(rows[batching.LENGTH])
    ]


def decode_losses(prepared):
    """For each row of a decoder, its text and the part of that which has the loss."""
    decode = prepared.tokenizer.decode
    return [
        (decode(ids), decode([label for label in labels if label != IGNORED]))
        for ids, labels in unpad(prepared, "input_ids", "labels")
    ]


def list_classes(prepared):
    return list(prepared.source.config.id2label.values())


def make_byte_tokenizer(**special_tokens):
    """A token for each byte, so that no boundary between two texts is hidden."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special_tokens)
