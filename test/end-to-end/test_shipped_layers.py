"""One layer in each encoding that checkpoints ship in, against the library that owns it."""

import json
from functools import partial

import memopt
import onnx
import pytest
import torch
from memopt.exporting.experts import multiply
from memopt.models import encodings, packed, shards
from safetensors.torch import save_file
from shipping import METHODS, name_parts, read_frozen, ship_fp8

from models import export_plainly
from networks import Projection
from tools import Run, call, compile_model, write_rows

ROWS, COLUMNS = 16, 64


def make_cases():
    torch.manual_seed(0)
    cases, weight = read_frozen(), torch.empty(ROWS, COLUMNS)
    for name, block, scale_type in [
        ("fp8-blocks", (8, 32), torch.bfloat16),
        ("fp8-narrow", (4, 4), torch.float32),
        ("fp8-tensor", (ROWS, COLUMNS), torch.float32),
    ]:
        cases[name] = ({"quant_method": "fp8"}, *ship_fp8(weight, block, scale_type))
    parts, decoded = ship_fp8(weight, (1, COLUMNS))
    parts["weight_scale"] = parts.pop("@_scale_inv")
    cases["fbgemm"] = ({"quant_method": "fbgemm_fp8"}, parts, decoded)
    return cases


CASES = make_cases()


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("probe"), {"x": torch.eye(COLUMNS)}
    names = {"output_names": ["loss", "hidden"], "dynamo": False}
    torch.manual_seed(0)
    export_plainly(Projection(ROWS, COLUMNS), rows, folder / "model.onnx", **names)
    write_rows(rows, folder / "rows")
    return folder


def save(folder, case, **changes):
    config, parts, _ = CASES[case]
    parts = {name: each for name, each in (parts | changes).items() if each is not None}
    save_file(name_parts("inner.weight", parts), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def find_weight(folder, case):
    (weight,) = packed.gather(shards.open_folder(folder), CASES[case][0]).values()
    return weight


def compile_probe(probe, encoding, folder, *options, precision="fp32"):
    model = onnx.load(probe / "model.onnx")
    (weight,) = (each for each in model.graph.initializer if each.name == "inner.weight")
    weight.metadata_props.add(key="memopt.encoding", value=str(encoding))
    onnx.save(model, folder / "model.onnx")
    plan = ("--freeze=inner.*", f"--precision={precision}", "--predict", *options)
    return compile_model(folder / "model.onnx", folder / "model.mopt", *plan)


def decode(probe, folder, *options):
    run = Run(folder / "model.mopt", probe / "rows", folder / "run", "--predict", *options)
    return run.predictions["hidden"].T, run.log


@pytest.mark.parametrize("case", CASES)
def test_values_are_those_of_the_owner(case, probe, device, tmp_path):
    save(tmp_path, case)
    weight, expected = find_weight(tmp_path, case), CASES[case][2]
    assert torch.equal(weight.read(), expected)
    compile_probe(probe, weight.find_encoding(), tmp_path)
    found, _ = decode(probe, tmp_path, device, "--check", "--weights", tmp_path)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("encoding", "error"),
    [("mxfp4", 0.15), ("fp8,8,48,0,0", 0.03), ("uint4,1,32,2,8", 0.08), ("uint8,1,24,1,0", 0.006)],
)
def test_random_weights_are_rounded_to_the_encoding(encoding, error, probe, device, tmp_path):
    found = []
    for each in ("", encoding):
        compile_probe(probe, each, tmp_path)
        found.append(decode(probe, tmp_path, device, "--weights=random")[0])
    assert 0 < (found[1] - found[0]).norm() < error * found[0].norm()


@pytest.mark.parametrize(("case", "is_kept"), [("awq", True), ("fp8-blocks", False)])
def test_only_eight_bits_are_rounded_again(case, is_kept, probe, tmp_path):
    save(tmp_path, case)
    compile_probe(probe, find_weight(tmp_path, case).find_encoding(), tmp_path, "--quantize=nf4")
    found, log = decode(probe, tmp_path, "--weights", tmp_path)
    assert torch.equal(found, CASES[case][2]) == is_kept == ("second time" not in log)
    assert (found - CASES[case][2]).norm() < 0.2 * found.norm()


def refuse(probe, folder, weights=""):
    options = ("--data", probe / "rows", "--predict", "--weights", folder / weights)
    return call("run", folder / "model.mopt", *options, "--out", folder / "run", status=1)


def write_map(folder, tensors, join, config=None):
    save_file(tensors, folder / "model.safetensors")
    files = {"model.safetensors": {name: name for name in tensors}}
    fields = {"name": "pieces", "files": files, "joins": {"inner.weight": join}}
    (folder / "a.map").write_text(json.dumps(fields | {"quantization_config": config or {}}))


def save_pieces(folder, pieces, config):
    """Each has its tensors and its values. Returns the encoding of their join."""
    tensors = {k: x for name, each in pieces.items() for k, x in name_parts(name, each[0]).items()}
    write_map(folder, tensors, {"pieces": list(pieces)}, config)
    found = packed.gather(shards.open_folder(folder), config).values()
    return encodings.join([(each.find_encoding(), len(each.describe())) for each in found], COLUMNS)


@pytest.mark.parametrize("method", ["awq", "bitsandbytes", "fp8", "gptq"])
def test_pieces_keep_their_codes(method, probe, device, tmp_path):
    torch.manual_seed(0)
    encode, config = METHODS[method][0], {"quant_method": method}
    encode = partial(encode, block=(8, 32)) if method == "fp8" else encode
    pieces = {f"{i}.weight": encode(torch.randn(ROWS // 2, COLUMNS) * i) for i in (1, 2)}
    compile_probe(probe, save_pieces(tmp_path, pieces, config), tmp_path)
    values, log = decode(probe, tmp_path, device, "--weights", tmp_path / "a.map")
    assert torch.equal(values, torch.cat([each[1] for each in pieces.values()]).float())
    assert "second time" not in log


class Experts(torch.nn.Module):
    """On the rows of an identity matrix, gives each expert's weight as [inputs, outputs]."""

    def __init__(self, is_transposed):
        super().__init__()
        shape = (COLUMNS, 32) if is_transposed else (32, COLUMNS)
        self.inner, self.is_transposed = torch.nn.Module(), is_transposed
        self.inner.weight = torch.nn.Parameter(torch.ones(3, *shape))

    def forward(self, x, choices):
        weights = self.inner.weight if self.is_transposed else self.inner.weight.mT
        result = multiply(x, weights, choices)
        return {"loss": result.sum(), "logits": result}


@pytest.mark.parametrize("method", METHODS)
def test_a_product_of_experts_decodes_them(method, device, tmp_path):
    torch.manual_seed(0)
    encode, config, is_whole = METHODS[method][0], {"quant_method": method}, method == "mxfp4"
    rows = {
        "x": torch.eye(COLUMNS)[:, None].repeat(1, 3, 1),
        "choices": torch.arange(3).repeat(COLUMNS, 1),
    }
    memopt.export(Experts(is_whole), rows, tmp_path / "model.onnx")
    write_rows(rows, tmp_path / "rows")
    if is_whole:
        pieces = {"all.up_proj": encode(torch.empty(3, COLUMNS, 32))}
        expected, encoding = pieces["all.up_proj"][1], "mxfp4"
        save_pieces(tmp_path, pieces, config)
    else:
        pieces = {f"{i}.weight": encode(torch.randn(32, COLUMNS)) for i in range(3)}
        expected = torch.stack([each[1].T for each in pieces.values()])
        encoding = save_pieces(tmp_path, pieces, config)
    compile_probe(tmp_path, encoding, tmp_path, precision="bf16")
    flags = ("--predict", device, "--weights", tmp_path / "a.map")
    run = Run(tmp_path / "model.mopt", tmp_path / "rows", tmp_path / "run", *flags)
    assert torch.equal(run.predictions["logits"].transpose(0, 1).bfloat16(), expected.bfloat16())


def test_a_transposed_piece_keeps_its_codes(probe, tmp_path):
    parts, decoded = ship_fp8(torch.empty(COLUMNS, ROWS), (32, 4))
    write_map(tmp_path, name_parts("a.b", parts), {"pieces": ["a.b"], "transposed": True})
    compile_probe(probe, "fp8,4,32,0,0", tmp_path)
    assert torch.equal(decode(probe, tmp_path, "--weights", tmp_path / "a.map")[0], decoded.T)


def test_pieces_must_make_their_weight(probe, tmp_path):
    compile_probe(probe, "", tmp_path, "--target=cpu")
    tensors = {"a": torch.ones(8, COLUMNS), "b": torch.ones(8, 3), "c": torch.ones(7, COLUMNS)}
    for pieces, cause in {
        "": "of no pieces",
        "ad": "of 'd', which it lacks",
        "ab": "needs rows of 64",
        "ac": "have 960 values",
    }.items():
        write_map(tmp_path, tensors, {"pieces": list(pieces)})
        assert cause in refuse(probe, tmp_path, "a.map")


def test_a_program_for_other_groups_is_refused(probe, tmp_path):
    save(tmp_path, "awq")
    compile_probe(probe, "uint4,1,16,2,0", tmp_path)
    assert "keeps 'inner.weight' in Uint4" in refuse(probe, tmp_path)


def test_gptq_needs_its_config(probe, tmp_path):
    save(tmp_path, "gptq-4")
    (tmp_path / "config.json").unlink()
    compile_probe(probe, "", tmp_path)
    assert "no config.json beside it" in refuse(probe, tmp_path)
    with pytest.raises(memopt.MemoptError, match="its config does not say how"):
        packed.gather(shards.open_folder(tmp_path), {})


@pytest.mark.parametrize("encoding", ["fp6", "fp8,a", "fp8,3,32,0,0", "mxfp4,1", "uint4,1,32,9,0"])
def test_an_impossible_encoding_is_refused(encoding, probe, tmp_path):
    with pytest.raises(AssertionError, match=r"exit 1\n.*'inner.weight'.*encoding"):
        compile_probe(probe, encoding, tmp_path)


def fill(shape, value, dtype):
    return torch.full(shape, value, dtype=torch.uint8).view(dtype)


DAMAGES = {
    "needs 'inner.qzeros'": ("awq", {"qzeros": None}),
    "needs 'inner.scales' as F16 [2, 16]": ("awq", {"scales": torch.ones(2, 8)}),
    "names group 4 of 4": ("gptq-4-ordered", {"g_idx": torch.full([64], 4).int()}),
    "reads 4 or 8 bits": ("gptq-4", {"qzeros": torch.zeros(2, 1).int()}),
    "packs -1 values": ("compressed-int4", {"weight_shape": torch.tensor([16, -1])}),
    "do not divide its 16 by 64": ("fp8-blocks", {"@_scale_inv": torch.ones(3, 2)}),
    "needs 'inner.weight_scale'": ("fp8-blocks", {"@_scale_inv": None}),
    "cannot scale [1, 16, 64]": (
        "fp8-tensor",
        {"@": fill((1, 16, 64), 1, torch.float8_e4m3fn), "@_scale_inv": torch.ones(())},
    ),
    "experts of fbgemm_fp8": ("fbgemm", {"@": fill((1, 16, 64), 1, torch.float8_e4m3fn)}),
    "type F8_E5M2": ("fp8-blocks", {"@": fill((16, 64), 1, torch.float8_e5m2)}),
    "not a number": ("fp8-blocks", {"@": fill((16, 64), 255, torch.float8_e4m3fn)}),
    "reads MXFP4": ("compressed-mxfp4", {"weight_scale": fill((16, 4), 1, torch.float8_e4m3fn)}),
    "the model needs [16, 64]": ("fp8-tensor", {"@": fill((64, 16), 1, torch.float8_e4m3fn)}),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_weight_is_named(cause, probe, tmp_path):
    case, changes = DAMAGES[cause]
    save(tmp_path, case, **changes)
    compile_probe(probe, "", tmp_path, "--target=cpu")
    message = refuse(probe, tmp_path)
    assert cause in message and "model.safetensors" in message
