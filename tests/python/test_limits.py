"""Input past a stated limit is refused by name, in little time and memory. Input just within it works."""

import resource
import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from helpers import parse_model, random_array, run_command

X = random_array(3, 4)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def run_capped(model, data="x.npy", status=1):
    Path("m.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    flags = ["--device", "cpu", "--threads", "2", "--preprocess", "stretch", "-o", "y.npy"]
    return run_command("run", "m.onnx", data, *flags, status=status, preexec_fn=cap).stderr


def model_of(body, **weights):
    return parse_model(f"g (float[1,4] x) => (float[1,4] y) {{ {body} }}", **weights)


def through_rank(rank):
    return model_of("t = Reshape(x, high) n = Neg(t) y = Reshape(n, low)", high=[1] * (rank - 1) + [4], low=[1, 4])


def nested_ifs(depth):
    """As bytes, since protobuf's own parser and printer stop at 100 messages within each other."""

    def field(number, content):
        size, length = len(content), b""
        while size > 127:
            length, size = length + bytes([size & 127 | 128]), size >> 7
        return bytes([number << 3 | 2]) + length + bytes([size]) + content

    def graph(node, output):
        return field(1, node) + field(12, field(1, output.encode()))

    def branch(name, body):
        return field(5, field(1, name) + field(6, body) + b"\xa0\x01\x05")

    leaf = body = graph(helper.make_node("Neg", ["x"], ["leaf"]).SerializeToString(), "leaf")
    for level in reversed(range(depth)):
        node = helper.make_node("If", ["yes"], [f"y{level}"]).SerializeToString()
        body = graph(node + branch(b"then_branch", body) + branch(b"else_branch", leaf), f"y{level}")
    model = model_of("y = Neg(x)", yes=True)
    around = onnx.GraphProto(input=model.graph.input, initializer=model.graph.initializer).SerializeToString()
    model.ClearField("graph")
    return model.SerializeToString() + field(7, body + around)


def doubling_functions(levels):
    """A file of a few kilobytes that stands for 2 ** levels nodes."""
    model = model_of(f"y = own.f{levels}(x)")
    model.opset_import.append(helper.make_opsetid("own", 1))
    for level in range(levels + 1):
        inner = {"op_type": f"f{level - 1}", "domain": "own"} if level else {"op_type": "Neg"}
        nodes = [helper.make_node(inputs=[a], outputs=[b], **inner) for a, b in ("xt", "ty")]
        model.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], nodes, model.opset_import))
    return model


def loop(trips):
    body = "b (int64 i, bool go, float[1,4] a) => (bool on, float[1,4] b) { on = Identity(go) b = Neg(a) }"
    return model_of(f"y = Loop<body = {body}>(trips, yes, x)", trips=trips, yes=True)


def summing(shape):
    return model_of("big = ConstantOfShape(shape) sum = ReduceSum<keepdims = 0>(big) y = Add(x, sum)", shape=shape)


@pytest.mark.parametrize(
    ("make", "size", "message"),
    [
        (through_rank, 33, "limit of 32 axes"),
        (through_rank, 100_000, "limit of 32 axes"),
        (nested_ifs, 33, "limit of 32"),
        (nested_ifs, 5_000, "limit of 32"),
        (doubling_functions, 30, "limit of 1000000 nodes"),
        (loop, 2**62, "limit of 100000 trips"),
        (summing, [2**20, 2**20, 2], "limit of 2^40 elements"),
        (summing, [2**32, 2**32], "limit of 2^40 elements"),
        (summing, [2**62, 4, 0], "limit of 2^40"),
    ],
)
def test_a_model_past_a_limit(make, size, message):
    assert message in run_capped(make(size))


@pytest.mark.parametrize(("make", "size"), [(through_rank, 32), (nested_ifs, 32), (loop, 99_999)])
def test_a_model_within_a_limit(make, size):
    run_capped(make(size), status=0)
    np.testing.assert_array_equal(np.load("y.npy").reshape(X.shape), -X)


def test_a_tensor_larger_than_the_memory():
    model = parse_model("g (float[1,4] x) => (float[1,A,B,4] y) { y = Expand(x, shape) }", shape=[1, 2**18, 2**18, 4])
    assert "memory" in run_capped(model)


def test_an_npy_header_that_claims_too_much():
    for shape, message in [((2**38, 4), "cut short"), ((2**62, 4), "limit of 2^40 elements")]:
        with Path("x.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        assert message in run_capped(model_of("y = Neg(x)"))


def test_an_npz_that_unpacks_to_more_than_it_says():
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", Path("x.npy").read_bytes() + bytes(50 << 20))
    content = bytearray(Path("x.npz").read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, Path("x.npy").stat().st_size)
    Path("x.npz").write_bytes(content)
    assert "damaged" in run_capped(model_of("y = Neg(x)"), "x.npz")


def test_an_image_header_that_claims_too_much():
    header = struct.pack("<2sIIIIiiHH", b"BM", 54, 0, 54, 40, 20_000, 20_000, 1, 24)
    Path("x.bmp").write_bytes(header + bytes(100))
    assert "2^28" in run_capped(parse_model("g (float[1,3,4,4] x) => (float[1,3,4,4] y) { y = Neg(x) }"), "x.bmp")
