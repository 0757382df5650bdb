"""A sample of the catalogue of model types, which `make catalogue` runs in full."""

import json
import re
import subprocess
import sys

from tools import HAS_GPU, ROOT

# Each stands for a kind of fault.
KINDS = {
    # Buffers that only the constructor gives values.
    "apertus:causal-lm": "agrees",
    # A mask that earlier layers compute, so that its rows must stay padded.
    "deepseek_v32:causal-lm": "agrees",
    # A loop over queries.
    "qwen4_exp_text:causal-lm": "agrees",
    # Settings that differ by layer.
    "neomme:masked-lm": "agrees",
    # A mask from vmap, in a composite config.
    "t5gemma2:seq2seq": "agrees",
    # Without padding, transformers leaves out its causal mask.
    "umt5:seq2seq": "agrees",
    "xlnet:causal-lm": "refused",
    # Experts outside transformers' interface.
    **{f"{kind}:causal-lm": "agrees" for kind in ("aria_text", "dbrx", "jetmoe", "llama4_text")},
    "longcat_flash:causal-lm": "agrees",
    "switch_transformers:seq2seq": "agrees",
    "nllb-moe:seq2seq": "refused",
}


def run(folder, *options):
    line = [sys.executable, ROOT / "test/catalogue", f"--results={folder / 'results'}", "--jobs=1"]
    subprocess.run([*line, *options], check=False)
    return [json.loads(each) for each in (folder / "results").read_text().splitlines()]


def list_agreeing(page):
    lists = re.findall(r"\*\*`(.+?)`:\*\*(.*?)\n\n", page + "\n", re.DOTALL)
    return {f"{kind}:{task}" for task, kinds in lists for kind in re.findall(r"[\w-]+", kinds)}


def test_a_seeded_sample_is_as_the_manual_says(tmp_path):
    """In bf16, which experts a token gets depends on the device's rounding."""
    device = f"--device={'cuda' if HAS_GPU else 'cpu'}"
    found = run(tmp_path, "--sample=5", "--seed=25", device, f"--page={tmp_path / 'page'}")
    entries = {each["entry"] for each in found}
    others = [each for each in found if each["verdict"] != "agrees"]
    assert len(found) == 10 and len(others) < 4
    agreeing = entries - {each["entry"] for each in others}
    assert agreeing == list_agreeing((tmp_path / "page").read_text())
    listed = list_agreeing((ROOT / "docs/models.md").read_text())
    for each in others:
        assert each["verdict"] != "fails"
        if each["precision"] == "fp32":
            assert each["verdict"] != "differs" and each["entry"] not in listed


def test_types_that_need_more_than_most(tmp_path):
    found = {each["entry"]: each for each in run(tmp_path, *KINDS, "--precision=fp32")}
    assert {entry: each["verdict"] for entry, each in found.items()} == KINDS
    assert "XLNetLMHeadModel sees later tokens" in found["xlnet:causal-lm"]["reason"]
