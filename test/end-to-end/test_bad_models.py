"""Models, modules and profiles that are damaged, too large, or out to do harm."""

import json
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from tools import Run, call, compile_model

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
FLOAT = TensorProto.FLOAT


def make_model(nodes, initializers=(), shape=(2, 3), output="y"):
    x = helper.make_tensor_value_info("x", FLOAT, shape)
    y = helper.make_empty_tensor_value_info(output)
    graph = helper.make_graph(nodes, "model", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def make_trainable(weight, label=None):
    nodes = [
        helper.make_node("Mul", ["x", weight.name], ["product"], label),
        helper.make_node("ReduceSum", ["product"], ["loss"], label, keepdims=0),
    ]
    return make_model(nodes, [weight], output="loss")


def write(model, path):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(model.SerializeToString())
    return path


def write_external(path, **fields):
    weight = TensorProto(name="w", dims=WEIGHT.shape, data_type=FLOAT, data_location="EXTERNAL")
    for key, value in fields.items():
        weight.external_data.add(key=key, value=str(value))
    return write(make_trainable(weight), path)


def train(model, folder, *options):
    compile_model(model, folder / "model.mopt", *options or ["--target=cpu"])
    save_file({"x": np.ones((2, 3), np.float32)}, folder / "rows")
    return Run(folder / "model.mopt", folder / "rows", folder / "run", "--device=cpu")


@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "{}/secret", "link"])
def test_external_data_stays_in_the_folder(location, tmp_path):
    (tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    model = write_external(tmp_path / "model/model.onnx", location=location.format(tmp_path))
    (tmp_path / "model/link").symlink_to("../secret")
    assert re.search("model.onnx.*outside its folder", call("import", model, status=1))


def test_a_hub_cache_works_through_its_links(tmp_path):
    write_external(tmp_path / "blobs/1", location="model.onnx_data")
    (tmp_path / "blobs/2").write_bytes(WEIGHT.tobytes())
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2")
    assert train(snapshot / "model.onnx", tmp_path).losses == [WEIGHT.sum()]


def test_a_path_may_climb_out_of_a_link(tmp_path):
    write(make_trainable(numpy_helper.from_array(WEIGHT, "w")), tmp_path / "real/model.onnx")
    (tmp_path / "real/inner").mkdir()
    (tmp_path / "link").symlink_to("real/inner")
    assert train(tmp_path / "link/../model.onnx", tmp_path).losses == [WEIGHT.sum()]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"length": 20}, "does not match its shape"),
        ({"offset": -4}, "is not a number of bytes"),
        ({"offset": 4}, "weights"),
    ],
)
def test_external_data_must_be_where_it_is_said_to_be(fields, message, tmp_path):
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes())
    model = write_external(tmp_path / "model.onnx", location="weights", **fields)
    assert message in call("import", model, status=1)


def nest_branches(depth):
    node = helper.make_node("Neg", ["x"], ["y"])
    for _ in range(depth):
        branch = helper.make_graph([node], "branch", [], [helper.make_empty_tensor_value_info("y")])
        node = helper.make_node("If", ["x"], ["y"], then_branch=branch)
    return make_model([node])


def fill_and_sum(*shape):
    nodes = [
        helper.make_node("ConstantOfShape", ["shape"], ["zeros"]),
        helper.make_node("ReduceSum", ["zeros"], ["y"]),
    ]
    return make_model(nodes, [numpy_helper.from_array(np.array(shape), "shape")])


def recur(steps):
    weights = [numpy_helper.from_array(np.ones((1, 1, 1), np.float32), name) for name in "wr"]
    return make_model([helper.make_node("RNN", ["x", "w", "r"], ["y"])], weights, (steps, 1, 1))


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: make_model([onnx.NodeProto()] * 500_001), 500_000),
        (lambda: nest_branches(17), 16),
        (lambda: make_model([helper.make_node("Neg", ["x"], ["y"])], shape=[1] * 33), 32),
        (lambda: fill_and_sum(2**23, 2**22), 2**44),
        (lambda: recur(2**24), 2**24 - 1),
    ],
    ids=["nodes", "nesting", "rank", "elements", "steps"],
)
def test_a_model_past_a_limit_is_refused(make, limit, tmp_path):
    message = call("import", write(make(), tmp_path / "huge.onnx"), status=1)
    assert re.search(rf"huge.onnx.*limit (of|is) {limit}\b", message)


@pytest.fixture(scope="module")
def planned(perceptron):
    path = perceptron.onnx.with_name("planned.mlir")
    call("opt", perceptron.onnx, "--target=cpu", "--budget=1GiB", "-o", path)
    return path.read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short or corrupt"),
        (lambda text: "", "it is empty"),
        (lambda text: "module {}", "neither a plan, nor one graph.entry"),
        (lambda text: "module attributes {a = " + "[" * 10**6, "nests deeper than the limit of 64"),
        (lambda text: "ML\xefR", "bytecode"),
        (lambda text: text.replace("memopt.version = 2", "memopt.version = 3"), "has version 3"),
        (lambda text: re.sub(r"(arena_bytes = )\d+", r"\g<1>256", text), "its plan is corrupt"),
    ],
    ids=["short", "empty", "bare", "deep", "bytecode", "newer", "overlapping"],
)
def test_a_damaged_module_is_named(planned, change, message, tmp_path):
    (tmp_path / "bad.mlir").write_bytes(change(planned).encode("latin-1"))
    said = call("compile", tmp_path / "bad.mlir", "-o", tmp_path / "out", status=1)
    assert re.search(f"bad.mlir.*{message}", said)


def test_a_module_cannot_ask_for_any_file(tmp_path):
    (tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    model, module = write_external(tmp_path / "a/m.onnx", location="absent"), tmp_path / "a/m.mlir"
    call("import", model, "-o", module)
    module.write_text(module.read_text().replace("a/absent", "secret"))
    assert "outside the module's folder" in call("opt", module, "--budget=min", status=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"name": "cut', "not JSON"),
        ("[" * 10**5, "nests too deep"),
        ('{"bandwidth": 0}', "'bandwidth' must be from"),
        ('{"runtime_bytes": "much"}', "'runtime_bytes' has a wrong type"),
        ('{"runtime_bytes": 9223372036854775807.0}', "'runtime_bytes' is too large"),
    ],
    ids=["short", "deep", "range", "type", "huge"],
)
def test_a_damaged_profile_is_named(perceptron, text, message, tmp_path):
    (tmp_path / "card.json").write_text(text)
    options = ("--budget=min", "--target", tmp_path / "card.json")
    assert re.search(f"card.json.*{message}", call("opt", perceptron.onnx, *options, status=1))


def test_names_stay_text(tmp_path):
    name = 'w"\\ */\n#error injected\n</script>\N{SNOWMAN}%s{0}'
    model = write(make_trainable(numpy_helper.from_array(WEIGHT, name), name), tmp_path / "m.onnx")
    call("import", model, "-o", tmp_path / "m.mlir")
    # NVRTC would stop at the #error.
    run = train(tmp_path / "m.mlir", tmp_path, "--target=h100", "--precision=fp32")
    assert list(run.weights) == [name]

    call("opt", model, "--budget=min", f"--report={tmp_path / 'plan.html'}")
    page = (tmp_path / "plan.html").read_text()
    data = json.loads(page.split('type="application/json">')[1].split("</script>")[0])
    assert name in [variable["name"] for variable in data["variables"]]


@pytest.mark.parametrize("name", [b"twelve_bytes"[:-1] + b"\xff", b"__metadata__"])
def test_a_name_that_cannot_be_saved_is_refused_before_training(name, tmp_path):
    model = make_trainable(numpy_helper.from_array(WEIGHT, "twelve_bytes"))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"twelve_bytes", name))
    options = ("--target=cpu", "-o", tmp_path / "out")
    assert "the name '" in call(
        "compile", tmp_path / "m.onnx", *options, status=1, errors="replace"
    )
