"""Model files as exporters write them give the clean result, and broken ones a message that names the cause."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import anybatch
from helpers import parse_model, random_array
from onnx_helpers import assert_same, make_model, one_node, run_once

X, W = random_array(1, 40), random_array(40, 30, seed=1)


def layer():
    return parse_model("g (float[1, 40] x) => (float[1, 30] y) { p = MatMul(x, w)  y = Relu(p) }", w=W)


def assert_is_layer(model):
    assert_same([anybatch.build(model, device="cpu").run(X)["y"]], [np.maximum(X @ W, 0)])


def refusal(model):
    with pytest.raises(anybatch.Error) as caught:
        anybatch.build(model, device="cpu", batch_axis="none")
    return str(caught.value)


def save_with_weights_file(folder, location="weights.bin"):
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_unsorted_nodes_weights_among_inputs_and_stale_value_info():
    model = layer()
    model.graph.node.reverse()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("p", onnx.TensorProto.INT8, [7]))
    assert_is_layer(model)


def test_weights_at_every_alignment():
    for shift in range(4):
        model = layer()
        model.producer_name = "x" * shift
        assert_is_layer(model)


@pytest.mark.parametrize("dtype", ["bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
def test_tensors_stored_as_lists_of_numbers(dtype):
    values = np.int64([0, 1, -3, 100]).astype(dtype)
    model, inputs = one_node("Concat", values, values, axis=0)
    code = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    model.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("in1", code, [4], values))
    assert not model.graph.initializer[0].raw_data
    assert_same(run_once(model, inputs), [np.tile(values, 2)], tolerance=0)


def test_weights_file_beside_the_model(tmp_path):
    path = save_with_weights_file(tmp_path / "modèle un")
    assert_is_layer(path)
    assert "weights.bin" in refusal(path.read_bytes())


def test_download_cache_that_links_both_files_to_one_folder(tmp_path):
    blobs = save_with_weights_file(tmp_path / "blobs").parent
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(blobs / name)
    assert_is_layer(tmp_path / "snapshot" / "model.onnx")


def in_hub_cache(folder, shared):
    """A model as Hugging Face keeps it. The files in `shared` lie in the store of all repositories."""
    snapshot = folder / "hub/models--a--b/snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    for file, digest in zip(
        sorted(save_with_weights_file(folder / "saved").parent.iterdir()), ["ab12", "cd34"], strict=True
    ):
        blob = folder / "hub/models--a--b/blobs" / digest
        stored = folder / "hub/blobs" / digest[:2] / digest if file.name in shared else blob
        for place in (blob, stored):
            place.parent.mkdir(parents=True, exist_ok=True)
        file.rename(stored)
        if stored != blob:
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        (snapshot / file.name).symlink_to(f"../../../blobs/{digest}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("shared", [[], ["weights.bin"], ["model.onnx"], ["model.onnx", "weights.bin"]], ids=str)
def test_a_model_in_the_hugging_face_cache(tmp_path, shared):
    assert_is_layer(in_hub_cache(tmp_path, shared))


@pytest.mark.parametrize("link", ["snapshots/0123/onnx/weights.bin", "blobs/cd34"])
@pytest.mark.parametrize("target", ["other.bin", "hub/token", "hub/models--c--d/blobs/ef56"])
def test_other_links_out_of_the_hugging_face_cache_are_refused(tmp_path, link, target):
    path = in_hub_cache(tmp_path, ["weights.bin"])
    (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / target).write_bytes(W.tobytes())
    (tmp_path / "hub/models--a--b" / link).unlink()
    (tmp_path / "hub/models--a--b" / link).symlink_to(tmp_path / target)
    assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize("location", ["../other.bin", "sub/../../other.bin", "{folder}/other.bin", "link.bin"])
def test_weights_cannot_come_from_outside_the_folder(tmp_path, location):
    (tmp_path / "other.bin").write_bytes(W.tobytes())
    path = save_with_weights_file(tmp_path / "model", location.format(folder=tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"1234", "cut short"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS")]
)
def test_weights_file_that_is_not_whole(tmp_path, content, cause):
    path = save_with_weights_file(tmp_path / "model")
    (path.parent / "weights.bin").write_bytes(content)
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        (b"ftrt" + bytes(60), "TensorRT engine"),
        (b"PK\x03\x04" + bytes(60), "zip archive"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (layer().SerializeToString()[:2000], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    message = refusal(tmp_path / "model.onnx")
    assert cause in message
    assert "model.onnx" in message


def test_damaged_bytes_give_a_result_or_a_refusal():
    settings = {"pads": [1, 1, 1, 1], "strides": [2, 1], "group": 1}
    model, inputs = one_node("Conv", random_array(1, 1, 4, 4), random_array(1, 1, 2, 2), **settings)
    clean = model.SerializeToString()
    kinds = set()
    for place in range(len(clean)):
        for change in (1, 2, 0x80):
            damaged = bytearray(clean)
            damaged[place] ^= change
            try:
                anybatch.build(bytes(damaged), device="cpu", batch_axis="none").run(inputs)
            except anybatch.Error as error:
                kinds.add(error.kind)
    assert "bad_file" in kinds
    assert "internal" not in kinds


def test_all_that_is_unsupported_is_listed_at_once():
    nodes = [
        make_node("ImageDecoder", ["x"], ["a"], name="decode"),
        make_node("Relu", ["a"], ["b"], name="act", leak=0.1),
        make_node("Relu", ["b"], ["c"], name="custom", domain="com.example"),
        make_node("StringNormalizer", ["c"], ["y"]),
    ]
    message = refusal(make_model(nodes, {"x": X}, {}, ["y"]))
    for part in ("ImageDecoder", "'decode'", "attribute 'leak'", "'act'", "com.example", "StringNormalizer_3"):
        assert part in message


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([make_node("Add", ["x", "ghost"], ["y"], name="sum")], "'ghost'"),
        ([make_node("Add", ["x", "y"], ["y"], name="sum")], "its own output"),
        ([make_node("Neg", ["x"], ["y"])] * 2, "defined twice"),
        ([make_node("MatMul", ["x", "x"], ["y"], name="product")], "node 'product' (MatMul)"),
        ([make_node("Softmax", ["x"], ["y"], axis=2)], "axis 2"),
        ([make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.COMPLEX64)], "complex64"),
        ([make_node("Cast", ["x"], ["a"], to=onnx.TensorProto.INT4), make_node("Neg", ["a"], ["y"])], "int4"),
        ([make_node("Gelu", ["x"], ["y"], approximate="fast")], "approximate='fast'"),
        ([make_node("Unsqueeze", ["x"], ["y"], axes=list(range(40)))], "limit of 32 axes"),
    ],
)
def test_broken_graphs_are_explained(nodes, cause):
    assert cause in refusal(make_model(nodes, {"x": X}, {}, ["y"]))


def test_opset_from_the_future_is_refused():
    assert "opset 99" in refusal(one_node("Relu", X, opset=99)[0])


def test_function_that_calls_itself_is_refused():
    call = make_node("Again", ["x"], ["y"], domain="local")
    model = make_model([call], {"x": X}, {}, ["y"])
    model.functions.append(onnx.helper.make_function("local", "Again", ["x"], ["y"], [call], model.opset_import))
    assert "limit of 32" in refusal(model)
