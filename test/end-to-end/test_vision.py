"""From chats with images to a vision-language model that transformers loads."""

import base64
import functools
import json
import shutil

import datasets
import memopt
import numpy as np
import peft
import pytest
import torch
import transformers
from memopt.checking.with_images import ImageCheck
from memopt.cli import main
from memopt.data import preparing
from memopt.exporting import slotting
from PIL import ExifTags, Image

from bases import QUICK
from vision_models import IMAGE, TEMPLATE, save_vision_model

pytestmark = pytest.mark.usefixtures("cache")

Model = transformers.AutoModelForImageTextToText
ONE_STEP = {"optimizer": "sgd", "no_clip": True, "no_shuffle": True, "schedule": "constant"}
SIZES = {"wide.png": (56, 24), "tall.jpg": (16, 40), "small.png": (17, 15)}


def say(role, *parts):
    made = [
        {"type": "image", "path": x} if x in SIZES else {"type": "text", "text": x} for x in parts
    ]
    return {"role": role, "content": made}


CHATS = [
    [say("user", "wide.png", "\nWhat?"), say("assistant", "A bar.")],
    [say("user", "Hello"), say("assistant", "Hi.")],
    [
        *(say("user", "See ", "tall.jpg"), say("assistant", "A pole.")),
        *(say("user", "small.png", "And?"), say("assistant", "A dot.")),
    ],
    [say("user", "small.png"), say("assistant", "A dot again.")],
    [say("user", "tall.jpg", "Tall?"), say("assistant", "Yes.")],
]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return functools.cache(
        lambda family: save_vision_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture
def folder(tmp_path):
    (images := tmp_path / "data").mkdir()
    for name, (width, height) in SIZES.items():
        pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(pixels).save(images / name)
    return images


def write_rows(folder, rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(folder, chats):
    return write_rows(folder, [{"messages": chat} for chat in chats])


def encode(base, folder, chats):
    """Each row alone, as the processor gives it for inference."""
    processor, rows = transformers.AutoProcessor.from_pretrained(base), []
    apply = functools.partial(
        processor.apply_chat_template, tokenize=True, return_dict=True, return_tensors="pt"
    )
    for chat in json.loads(json.dumps(chats).replace('"path": "', f'"path": "{folder}/')):
        row = dict(apply(chat))
        row["labels"] = torch.full_like(row["input_ids"], -100)
        for place in range(1, len(chat), 2):
            start = apply(chat[:place], add_generation_prompt=True)["input_ids"].shape[1]
            end = apply(chat[: place + 1])["input_ids"].shape[1]
            row["labels"][0, start:end] = row["input_ids"][0, start:end]
        rows.append(row)
    return rows


def compute_loss(model, rows):
    counts = torch.tensor([(row["labels"] != -100).sum() for row in rows])
    return (torch.stack([model(**row).loss for row in rows]) * counts).sum() / counts.sum()


def measure(model, rows):
    with torch.no_grad():
        return pytest.approx(compute_loss(model.eval(), rows).item(), abs=1e-4)


def assert_an_epoch_is_pytorchs(base, folder, chats, **options):
    data, options = write_chats(folder, chats), QUICK | ONE_STEP | {"lr": 0.1} | options
    result = memopt.finetune(base, data, folder.parent / "run", data, **options)
    model, rows = Model.from_pretrained(base).train(), encode(base, folder, chats)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for part in filter(None, (rows[:4], rows[4:])):
        optimizer.zero_grad()
        compute_loss(model, part).backward()
        optimizer.step()
    tuned = Model.from_pretrained(result.out)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-5)
    assert result.eval_loss == measure(tuned, encode(result.out, folder, chats))


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma4", "llava", "smolvlm", "qwen2_5_vl", "qwen3_vl"]
)
def test_an_epoch_with_images_is_pytorchs(family, bases, folder, device, capfd):
    """In the smallest plan, so that rows are taken apart. The second batch is short."""
    where = device.partition("=")[2]
    assert_an_epoch_is_pytorchs(bases(family), folder, CHATS, device=where, budget="min")
    log = capfd.readouterr().err
    assert "on a small twin" in log and (where == "cuda" or " micro-batches" in log), log


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_text_alone_is_packed_and_keeps_the_tower(family, bases, folder, capfd):
    chats = [[say("user", "Why" + "?" * 9 * n), say("assistant", "So" + "!" * n)] for n in range(5)]
    assert_an_epoch_is_pytorchs(bases(family), folder, chats)
    log = capfd.readouterr().err
    assert "on a small twin" in log and "batches are padded" not in log, log


def test_an_adapter_resumes_merges_and_loads_in_peft(bases, folder, tmp_path, capfd):
    """With one image a row, the tower's attention needs no stored mask."""
    base, chats, run = bases("qwen3_vl"), [CHATS[0], CHATS[1], CHATS[4]], tmp_path / "run"
    data, options = write_chats(folder, chats), QUICK | {"lora_rank": 2, "lr": 0.02}
    memopt.finetune(base, data, run, data, save_every=1, **options)
    assert "stored whole" not in capfd.readouterr().err
    result = memopt.finetune(out=run, resume=True, epochs=2)
    adapted = peft.AutoPeftModel.from_pretrained(run)
    assert type(adapted.get_base_model()) is transformers.Qwen3VLForConditionalGeneration
    assert adapted.model.model.visual.blocks[0].attn.qkv.lora_B.default.weight.any()
    assert result.steps == 2 and result.eval_loss == measure(adapted, encode(run, folder, chats))
    memopt.merge(run, merged := tmp_path / "merged")
    assert result.eval_loss == measure(Model.from_pretrained(merged), encode(merged, folder, chats))


def test_adapters_may_leave_out_a_tower_that_is_quantized(bases, folder, tmp_path):
    data, run = write_chats(folder, CHATS[2:]), tmp_path / "run"
    options = QUICK | {"lora_rank": 2, "lr": 0.02, "quantize": "int8"}
    options["lora_targets"] = ["text_model.*"]
    result = memopt.finetune(bases("idefics3"), data, run, data, **options)
    adapted = peft.AutoPeftModel.from_pretrained(run).named_parameters()
    names = [name for name, _ in adapted if "lora_A" in name]
    assert len(names) == 2 * 7 and all(".text_model." in name for name in names)
    memopt.merge(run, merged := tmp_path / "merged")
    rows = encode(merged, folder, CHATS[2:])
    assert result.eval_loss == measure(Model.from_pretrained(merged), rows)


def take_rows(base, data, **options):
    (rows,) = preparing.prepare(str(base), [data], QUICK | {"seed": 0} | options).sets
    return rows.take(np.arange(len(rows)))


def test_images_are_the_same_however_they_are_given(bases, folder):
    base, image, answer = bases("qwen3_vl"), folder / "wide.png", say("assistant", "A bar.")
    expected = take_rows(base, write_chats(folder, [[say("user", "wide.png", "What?"), answer]]))
    encoded, plain = base64.b64encode(image.read_bytes()).decode(), {"answer": "A bar."}
    plain["question"] = "What?"

    def ask(part):
        asked = {"role": "user", "content": [part, {"type": "text", "text": "What?"}]}
        return {"messages": [asked, answer]}

    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A bar."}]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(image).transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    in_files = [
        {"id": 1, "image": "wide.png", "conversations": turns},
        {"images": ["wide.png"], **ask({"type": "image", "text": None})},
        {"images": ["wide.png"], "messages": [{"role": "user", "content": "What?"}, answer]},
        ask({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        ask({"type": "image", "base64": encoded}),
        ask({"type": "image", "image": f"file://{image}"}),
        {"photo": "turned.png", **plain},
    ]
    for row in in_files:
        np.testing.assert_equal(take_rows(base, write_rows(folder, [row])), expected, str(row))
    (folder / "metadata.csv").write_text("file_name,question,answer\nwide.png,What?,A bar.\n")
    embedded = datasets.Dataset.from_list([{"images": [Image.open(image)], **plain}])
    embedded.to_parquet(parquet := folder.parent / "rows.parquet")
    in_python = [ask({"type": "image", "image": Image.open(image)})]
    for data in (folder, embedded, parquet, in_python):
        np.testing.assert_equal(take_rows(base, data), expected)


def test_a_caption_needs_no_question(bases, folder):
    base, row = bases("gemma3"), {"image": "small.png", "caption": "A dot again."}
    expected = take_rows(base, write_chats(folder, [CHATS[3]]))
    np.testing.assert_equal(take_rows(base, write_rows(folder, [row])), expected)


def test_a_row_is_left_out_and_no_image_is_cut(bases, folder, capfd):
    base, data = bases("qwen3_vl"), write_chats(folder, CHATS)
    rows = take_rows(base, data, max_image_tokens=14)
    assert "left out 1 row with over 14 image tokens, the first at line 1" in capfd.readouterr().err
    assert rows["pixel_values"].shape[:2] == (4, 4 * 14)
    rows = take_rows(base, data, max_length=48)
    log = capfd.readouterr().err
    assert "left out 1 row with an image past --max-length=48, the first at line 3" in log
    assert "4 rows, of which 1 are truncated" in log and rows["input_ids"].shape == (4, 48)
    with pytest.raises(memopt.MemoptError, match="every row with an image has over 3 image tokens"):
        take_rows(base, data, max_image_tokens=3)


def ask_about(*parts, answer=None):
    turns = {"user": list(parts), "assistant": answer or "A bar."}
    return {"messages": [{"role": role, "content": each} for role, each in turns.items()]}


BAD_ROWS = {
    "line 1: .* is a URL": ask_about({"type": "image", "url": "https://example.invalid/a.png"}),
    "line 1: there is no file 'gone.png'": ask_about({"type": "image", "path": "gone.png"}),
    "cannot read the image of .*line 1": ask_about({"type": "image", "path": "rows.jsonl"}),
    "place for 1 of the row's images, and it has 0": ask_about({"type": "image"}),
    "place for 1 .* it has 2": {"images": [*SIZES][:2], "prompt": "<image>", "answer": "No."},
    "place for 1 .* it has 0": {
        "conversations": [{"from": "human", "value": "<image>?"}, *CHATS[0][1:]]
    },
    "an answer holds an image": ask_about({"type": "image"}, answer=[{"type": "image"}]),
    "type 'video'": ask_about({"type": "video", "path": "a.mp4"}),
    "it has 'video'": {"video": "a.mp4", "prompt": "<video>", "answer": "No."},
    "give --image-column": {"a": "wide.png", "b": "wide.png", "prompt": "?", "answer": "No."},
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_row_is_refused(message, bases, folder):
    with pytest.raises(memopt.MemoptError, match=message):
        take_rows(bases("qwen3_vl"), write_rows(folder, [BAD_ROWS[message]]))


def test_images_that_would_not_train_are_refused(bases, chat_model, folder, tmp_path, monkeypatch):
    data, template = write_chats(folder, CHATS), tmp_path / "blind.jinja"
    with pytest.raises(memopt.MemoptError, match="the model takes only text"):
        take_rows(chat_model, data)
    with pytest.raises(memopt.MemoptError, match="features depend on 'image_sizes'"):
        take_rows(bases("mistral3"), data)
    template.write_text(TEMPLATE.replace("IMAGE", ""))
    with pytest.raises(memopt.MemoptError, match="line 1: the chat template prints 0 of its 1"):
        take_rows(bases("llava"), data, chat_template=template)
    # The export would agree with a model that has this fault too.
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path / "cache"))
    spread = slotting._spread
    monkeypatch.setattr(
        slotting, "_spread", lambda features, *rest: spread(features.flip(0), *rest)
    )
    with pytest.raises(memopt.MemoptError, match="changes its loss or gradients"):
        memopt.finetune(bases("llava"), data, tmp_path / "run", **QUICK)


def test_a_plan_needs_no_weights(bases, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    base, report = (
        shutil.copytree(bases("llava"), tmp_path / "base", ignore=ignore),
        tmp_path / "r.json",
    )
    flags = ["--target=t4", "--max-length=80", "--max-image-tokens=32", f"--report={report}"]
    assert main(["plan", str(base), *flags]) == 0
    images = json.loads(report.read_text())
    assert images["launches"] > memopt.plan(base, target="t4", max_length=80)["launches"]


def test_a_model_of_real_size_has_a_small_twin(bases, folder, tmp_path):
    """Without one, it would be refused."""
    base = shutil.copytree(bases("qwen2_5_vl"), tmp_path / "base")
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    text = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
    tower = {"hidden_size": 1280, "out_hidden_size": 3584, "patch_size": 4}
    transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope}, vision_config=tower, image_token_id=IMAGE
    ).save_pretrained(base)
    made = preparing.prepare(str(base), [write_chats(folder, CHATS)], QUICK | {"seed": 0})
    rows = {name: made.sample[name] for name in made.shapes.inputs}
    twin, _ = ImageCheck(made.source, made.source.build_empty(), rows, made.shapes)._make_twin()
    assert twin.num_parameters() < 10**6
