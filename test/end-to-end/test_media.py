"""From files of images and speech to a model that transformers loads."""

import csv
import io
import json

import datasets
import memopt
import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers
from memopt.data import preparing
from PIL import Image

from bases import QUICK, SMALL, write_jsonl

pytestmark = pytest.mark.usefixtures("cache")

VIT, WHISPER = "google/vit-base-patch16-224", "openai/whisper-tiny"
COLOURS = {"blue": (20, 40, 200), "green": (30, 190, 40), "red": (210, 30, 30)}
TRANSCRIPTS = ["Guten Morgen.", "Wo ist meine Karte, bitte?", "Danke."]
ONE_STEP = {"optimizer": "sgd", "no_clip": True, "no_shuffle": True, "schedule": "constant"}
Classifier, Transcriber = (
    transformers.AutoModelForImageClassification,
    transformers.AutoModelForSpeechSeq2Seq,
)


def save(folder, head, config, processor):
    torch.manual_seed(0)
    model = head.from_config(config)
    for name, buffer in model.named_buffers():
        buffer += 3 * name.endswith(("running_var", "num_batches_tracked"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_classifier(folder, config):
    config.id2label = dict(enumerate(COLOURS))
    processor = transformers.AutoProcessor.from_pretrained(VIT, size={"height": 32, "width": 32})
    return save(folder, Classifier, config, processor)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=48, **SMALL)
    return save_classifier(tmp_path_factory.mktemp("vit"), config)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its processor takes two seconds."""
    sizes = {"d_model": 24, "max_source_positions": 100, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.AutoConfig.from_pretrained(WHISPER, **sizes)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    processor.feature_extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    return save(tmp_path_factory.mktemp("whisper"), Transcriber, config, processor)


def write_images(folder, each=2):
    """Gives each file with its class, in the order of a listing."""
    generator, rows = np.random.default_rng(0), []
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            noise = generator.integers(-20, 20, (40 + 7 * index, 50, 3))
            path = folder / name / f"{index}.{'PNG' if index % 2 else 'jpg'}"
            Image.fromarray((noise + colour).astype(np.uint8)).save(path)
            rows.append((path, name))
    return rows


def make_image_batch(folder, rows):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    images = [transformers.image_utils.load_image(str(path)) for path, _ in rows]
    labels = torch.tensor([[*COLOURS].index(name) for _, name in rows])
    return {**processor(images, return_tensors="pt"), "labels": labels}


def make_tone(index, rate=16000, seconds=None):
    times = np.arange(round(rate * (seconds or 0.5 + 0.3 * index))) / rate
    return (0.3 * np.sin(2 * np.pi * 220 * (index + 1) * times)).astype(np.float32)


def write_speech(folder):
    folder.mkdir()
    for index in range(len(TRANSCRIPTS)):
        soundfile.write(folder / f"{index}.wav", make_tone(index), 16000, "FLOAT")
    with (folder / "metadata.csv").open("w", newline="") as file:
        rows = [(f"{index}.wav", text) for index, text in enumerate(TRANSCRIPTS)]
        csv.writer(file).writerows([("file_name", "transcription"), *rows])
    return folder


def make_speech_batch(folder, **prefix):
    """As the fine-tuning guide of transformers has it."""
    processor = transformers.AutoProcessor.from_pretrained(folder, **prefix)
    tones = [make_tone(index) for index in range(len(TRANSCRIPTS))]
    tokens = processor.tokenizer(TRANSCRIPTS, padding=True, return_tensors="pt")
    labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)[:, 1:]
    return {**processor(tones, sampling_rate=16000, return_tensors="pt"), "labels": labels}


def measure(model, batch):
    with torch.no_grad():
        return pytest.approx(model.eval()(**batch).loss.item(), abs=1e-4)


def take_rows(model, data, **options):
    (rows,) = preparing.prepare(str(model), [data], QUICK | {"seed": 0} | options).sets
    return rows.take(np.arange(len(rows)))


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_an_epoch_of_images_is_pytorchs(kind, vit, capfd, tmp_path):
    """The second batch is short, and a batch norm must not see rows that fill it."""
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    base = vit if kind == "vit" else save_classifier(tmp_path / "base", config)
    rows, model = write_images(tmp_path / "images"), Classifier.from_pretrained(base).train()
    data, options = tmp_path / "images", QUICK | ONE_STEP | {"lr": 0.1}
    result = memopt.finetune(base, data, tmp_path / "run", data, **options)
    assert "on a small twin" in capfd.readouterr().err
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for part in (rows[:4], rows[4:]):
        optimizer.zero_grad()
        model(**make_image_batch(base, part)).loss.backward()
        optimizer.step()
    tuned = Classifier.from_pretrained(result.out)
    assert tuned.config.id2label == dict(enumerate(COLOURS))
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-5)
    assert result.eval_loss == measure(tuned, make_image_batch(result.out, rows))


def test_an_adapter_for_images_gets_a_new_head(vit, tmp_path):
    rows = write_images(tmp_path / "images")[:4]
    files = [f"images/{path.parent.name}/{path.name}" for path, _ in rows]
    data = write_jsonl(tmp_path / "rows.jsonl", image=files, label=["cat", "cat", "dog", "dog"])
    result = memopt.finetune(vit, data, tmp_path / "run", data, lora_rank=2, **QUICK)
    tuned = Classifier.from_pretrained(result.out)
    assert tuned.config.id2label == {0: "cat", 1: "dog"}
    assert result.eval_loss == measure(tuned, make_image_batch(result.out, rows))


def test_images_are_the_same_however_they_are_given(vit, tmp_path):
    rows = write_images(tmp_path / "pets/train")
    expected, (paths, names) = make_image_batch(vit, rows), zip(*rows, strict=True)
    (tmp_path / "pets/train/blue/._0.jpg").write_bytes(b"macOS")
    (tmp_path / "pets/train/blue/notes.txt").write_text("not an image")
    stored = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    embedded = datasets.Dataset.from_dict({"image": stored, "label": names})
    embedded = embedded.cast_column("image", datasets.Image()).class_encode_column("label")
    embedded.to_parquet(tmp_path / "rows.parquet")
    on_windows = [f"pets\\train\\{path.parent.name}\\{path.name}" for path in paths]
    for data in (
        tmp_path / "pets",
        embedded,
        tmp_path / "rows.parquet",
        write_jsonl(tmp_path / "rows.jsonl", file_name=on_windows, category=names),
        [{"image": Image.open(path), "label": name} for path, name in rows],
    ):
        for name, ours in take_rows(vit, data).items():
            np.testing.assert_array_equal(ours, expected[name])


def test_a_list_takes_its_files_from_the_working_folder(vit, tmp_path):
    rows = [{"image": "gone.png", "label": name} for name in COLOURS]
    with pytest.raises(memopt.MemoptError, match=r"no file 'gone\.png' in the working folder"):
        memopt.finetune(vit, rows, tmp_path / "run", **QUICK)


def test_splits_are_not_classes(vit, tmp_path):
    for name in ("train", "unlabelled"):
        write_images(tmp_path / name)
    with pytest.raises(memopt.MemoptError, match="a split or a class"):
        take_rows(vit, tmp_path)
    rows = write_images(tmp_path / "val")
    assert take_rows(vit, tmp_path)["labels"].tolist() == [0, 0, 1, 1, 2, 2]
    table = [{"path": path, "category": name} for path, name in rows]
    _, held_out = preparing.prepare(str(vit), [table, tmp_path], QUICK | {"seed": 0}).sets
    assert len(held_out) == len(rows)


def test_a_run_goes_on_once_a_damaged_file_is_mended(vit, tmp_path):
    *_, (last, _), _ = write_images(data := tmp_path / "images", each=4)
    whole, options = last.read_bytes(), QUICK | {"no_shuffle": True, "batch_size": 2}
    expected = memopt.finetune(vit, data, tmp_path / "unbroken", **options)
    last.write_bytes(whole[:-100])
    with pytest.raises(memopt.MemoptError, match=r"cannot read the image of .*red/2\.jpg"):
        memopt.finetune(vit, data, tmp_path / "run", **options)
    last.write_bytes(whole)
    assert memopt.finetune(out=tmp_path / "run", resume=True).loss == pytest.approx(expected.loss)


def test_a_turned_photo_and_a_deep_scan_look_as_they_should(vit, tmp_path):
    grey = np.arange(32 * 48).reshape(32, 48).astype(np.uint8)
    Image.fromarray(grey).save(tmp_path / "plain.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    files = ["plain.png", "deep.png", "turned.png"]
    data = write_jsonl(tmp_path / "rows.jsonl", image=files, label=[*COLOURS])
    plain, *others = take_rows(vit, data)["pixel_values"]
    np.testing.assert_array_equal(others, [plain, plain])


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("gone.png", {}, "line 2: there is no file 'gone.png'"),
        ("rows.jsonl", {}, "cannot read the image of .*line 2"),
        (None, {}, "line 2: 'image' is missing"),
        ("red/0.jpg", {"task": "causal-lm"}, "it learns image-classification"),
        ("red/0.jpg", {"language": "de"}, "--language does not apply"),
    ],
)
def test_images_that_do_not_suit(file, options, message, vit, tmp_path):
    write_images(tmp_path)
    data = write_jsonl(tmp_path / "rows.jsonl", image=["blue/0.jpg", file], label=["blue", "red"])
    with pytest.raises(memopt.MemoptError, match=message):
        memopt.finetune(vit, data, tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


def test_pretrained_whisper_learns_from_a_folder(capfd, tmp_path):
    data, options = write_speech(tmp_path / "speech"), QUICK | {"batch_size": 3, "lr": 1e-4}
    result = memopt.finetune(WHISPER, data, tmp_path / "run", data, language="German", **options)
    assert "on a small twin" in capfd.readouterr().err
    batch = make_speech_batch(WHISPER, language="german", task="transcribe")
    assert result.loss == measure(Transcriber.from_pretrained(WHISPER), batch)
    tuned = Transcriber.from_pretrained(result.out)
    assert result.eval_loss == measure(tuned, batch) and result.eval_loss < result.loss
    made = tuned.generate(batch["input_features"], max_new_tokens=1, return_dict_in_generate=True)
    assert made["sequences"][0, 1:4].tolist() == batch["labels"][0, :3].tolist()


def test_an_adapter_for_speech_loads_and_merges(whisper, tmp_path):
    data, batch = write_speech(tmp_path / "speech"), make_speech_batch(whisper)
    result = memopt.finetune(whisper, data, tmp_path / "run", data, lora_rank=2, **QUICK)
    adapted = peft.PeftModel.from_pretrained(Transcriber.from_pretrained(whisper), result.out)
    assert result.eval_loss == measure(adapted, batch)
    memopt.merge(result.out, merged := tmp_path / "merged")
    assert result.eval_loss == measure(
        Transcriber.from_pretrained(merged), make_speech_batch(merged)
    )
    start = json.loads((merged / "generation_config.json").read_text())["forced_decoder_ids"]
    assert start == [[1, batch["labels"][0, 0]]]


def test_sound_is_mixed_down_and_resampled_and_never_cut(whisper, capfd, warned):
    def encode(samples, rate):
        soundfile.write(file := io.BytesIO(), samples, rate, "PCM_24", format="FLAC")
        return {"bytes": file.getvalue()}

    tone = make_tone(1, 44100)
    sounds = [
        encode(np.stack([1.5 * tone, 0.5 * tone], 1), 44100),
        {"array": make_tone(1, 8000), "sampling_rate": 8000},
        encode(make_tone(1, seconds=2.5), 16000),
    ]
    found = take_rows(whisper, [{"audio": each, "text": "Ja."} for each in sounds])
    assert "left out 1 row with over 2 s of sound, the first at row 3" in capfd.readouterr().err
    expected = make_speech_batch(whisper)["input_features"][1].numpy()
    # Where the tone ends, its spectrum depends on the rate.
    np.testing.assert_allclose(
        found["input_features"][..., 5:70], [expected[:, 5:70]] * 2, atol=1e-2
    )
    assert "clean_up_tokenization_spaces" not in warned.text


def test_a_plan_needs_no_files(vit, whisper):
    for model in (vit, whisper):
        assert memopt.plan(model, target="t4")["peak_bytes"] > 0
