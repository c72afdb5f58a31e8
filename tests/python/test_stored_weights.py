"""Weights of a few bits stay as small as they were stored, and agree with ONNX's reference and ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import anybatch
from helpers import assert_batch_rule, ort_session
from onnx_helpers import assert_same, make_model, one_node, run_once

RNG = np.random.default_rng(0)
E4M3, FP4, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
FP8 = [E4M3, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]
BITS = {FP4: 4, ml_dtypes.int4: 4, ml_dtypes.uint4: 4, ml_dtypes.int2: 2, ml_dtypes.uint2: 2}
TYPES = [*FP8, *BITS]


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def values_of(dtype):
    values = np.arange(1 << BITS.get(dtype, 8), dtype=np.uint8).view(dtype)
    return values[np.isfinite(values.astype(np.float32))]


def codes(dtype, *shape):
    return RNG.choice(values_of(dtype), shape)


def scales(dtype, *shape):
    """They bring the largest code to about 1."""
    return np.float32(RNG.uniform(0.5, 1, shape) / np.abs(values_of(dtype).astype(np.float32)).max())


def model_of(nodes, x, constants):
    model = make_model(nodes, {"x": x}, constants, ["y"], opset=25)
    model.opset_import.append(onnx.helper.make_opsetid("trt", 1))
    return model


def stored_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def check(model, x, device, expected=None, spare=0, tolerance=1e-5):
    """The values, the batch rule, and that the weights take at most `spare` bytes more than in the file."""
    if expected is None:
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    engine = anybatch.build(model, device=device, batch_axis="new", threads=1)
    assert_same([engine.run(x[None])["y"][0]], [expected], tolerance)
    assert engine.report["weight_bytes"] <= stored_bytes(model) + spare
    assert_batch_rule(engine, np.stack([RNG.permuted(x) for _ in range(3)]), batches=(3,))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_code_has_its_value(dtype, device):
    weights = np.resize(values_of(dtype), (32, 8))
    nodes = [make_node("DequantizeLinear", ["codes", "scale"], ["w"]), make_node("MatMul", ["x", "w"], ["y"])]
    model = model_of(nodes, floats(1, 32), {"codes": weights, "scale": np.float32(0.25)})
    engine = anybatch.build(model, device=device, threads=1)
    assert engine.report["weight_bytes"] == 32 * BITS.get(dtype, 8) + 8 * 4
    rows = np.eye(32, dtype=np.float32)
    for y in (engine.run(rows)["y"], [engine.run(row[None])["y"][0] for row in rows]):
        np.testing.assert_array_equal(y, weights.astype(np.float32) / 4)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("scaling", "layout"),
    [("tensor", "MatMul"), ("filter", "Gemm"), ("filter", "MatMul"), ("block", "Transpose"), ("block", "MatMul")],
)
def test_products(dtype, scaling, layout, device):
    """The last block is cut short, and so is the last word of the other scalings."""
    depth, along = 112 if scaling == "block" else 107, 0 if layout == "MatMul" else 1
    order = slice(None, None, 1 if along else -1)
    shape, settings = {
        "tensor": ((), {}),
        "filter": ((70,), {"axis": 1 - along}),
        "block": ((70, 4)[order], {"axis": along, "block_size": 32}),
    }[scaling]
    constants = {"codes": codes(dtype, *(70, depth)[order]), "scale": scales(dtype, *shape)}
    if "int" in dtype.__name__ and layout == "MatMul":
        constants["zero"] = codes(dtype, *shape)
    nodes = {
        "MatMul": [make_node("MatMul", ["x", "w"], ["y"])],
        "Gemm": [make_node("Gemm", ["x", "w"], ["y"], transB=1)],
        "Transpose": [make_node("Transpose", ["w"], ["t"]), make_node("MatMul", ["x", "t"], ["y"])],
    }[layout]
    x = floats(1, depth)
    model = model_of([make_node("DequantizeLinear", list(constants), ["w"], **settings), *nodes], x, constants)
    check(model, x, device, spare=70 * 7)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.uint4])
def test_scales_of_16_bits_stay_so(dtype, half, device):
    weights, scale, x = codes(dtype, 64, 40), scales(dtype, 4, 40).astype(half), floats(3, 64).astype(half)
    nodes = [
        make_node("DequantizeLinear", ["codes", "scale"], ["w"], axis=0, block_size=16),
        make_node("Cast", ["x"], ["a"], to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(half))),
        make_node("MatMul", ["a", "w"], ["b"]),
        make_node("Cast", ["b"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    x = np.float32(x)
    expected = x @ (np.float32(weights) * np.repeat(np.float32(scale), 16, 0))
    model = model_of(nodes, x, {"codes": weights, "scale": scale})
    check(model, x, device, expected, tolerance=float(ml_dtypes.finfo(half).eps))


def nvfp4(x, *after):
    """ModelOpt's weights: E2M1 in blocks of 16, whose E4M3 scales have one of their own."""
    constants = {"codes": codes(FP4, 50, 96), "s8": np.abs(codes(E4M3, 50, 6)), "s32": np.float32(1 / 2688)}
    nodes = [
        make_node("DequantizeLinear", ["s8", "s32"], ["scale"]),
        make_node("DequantizeLinear", ["codes", "scale"], ["w"], axis=-1, block_size=16),
    ]
    return model_of([*nodes, *after], x, constants)


def test_double_scales(device):
    x = floats(2, 96)
    check(nvfp4(x, make_node("Gemm", ["x", "w"], ["y"], transB=1)), x, device)


def test_weights_that_are_transposed_and_cast(device):
    x = floats(2, 96)
    casts = [make_node("Cast", [name], [f"{name}16"], to=onnx.TensorProto.FLOAT16) for name in "xt"]
    model = nvfp4(x, make_node("Transpose", ["w"], ["t"]), *casts, make_node("MatMul", ["x16", "t16"], ["y"]))
    check(model, x, device, tolerance=2e-3)


def test_weights_that_are_reshaped_from_their_blocks(device):
    constants = {"codes": codes(ml_dtypes.int4, 120, 32), "scale": floats(120), "shape": np.int64([40, 96])}
    nodes = [
        make_node("DequantizeLinear", ["codes", "scale"], ["blocks"], axis=0),
        make_node("Reshape", ["blocks", "shape"], ["w"]),
        make_node("Transpose", ["w"], ["t"]),
        make_node("MatMul", ["x", "t"], ["y"]),
    ]
    x = floats(2, 96)
    check(model_of(nodes, x, constants), x, device)


def test_weights_that_are_only_cast(device):
    nodes = [make_node("Cast", ["codes"], ["w"], to=onnx.TensorProto.FLOAT), make_node("MatMul", ["x", "w"], ["y"])]
    x = floats(2, 64)
    check(model_of(nodes, x, {"codes": codes(E4M3, 1, 64, 30)}), x, device, spare=30 * 4)


def in_blocks(x, block):
    """The blocks of the last axis, and the largest magnitude in each."""
    blocks = x.reshape(*x.shape[:-1], -1, block)
    return blocks, np.abs(blocks).max(-1, keepdims=True)


def through_nvfp4(x, factor):
    blocks, largest = in_blocks(x, 16)
    scale = np.float32(np.minimum(largest / 6 / factor, 448).astype(E4M3)) * factor
    steps = np.divide(blocks, scale, out=np.zeros_like(blocks), where=scale > 0)
    return (np.float32(np.clip(steps, -6, 6).astype(FP4)) * scale).reshape(x.shape)


def through_mxfp8(x):
    blocks, largest = in_blocks(x, 32)
    scale = np.float32(2 ** np.ceil(np.log2(np.maximum(largest / 448, 2.0**-127))))
    return (np.float32((blocks / scale).astype(E4M3)) * scale).reshape(x.shape)


def test_modelopt_nvfp4(device):
    x, weights, factor = floats(3, 64), floats(20, 64), np.float32(2 / 2688)
    x[0, :16] = 0
    nodes = [
        make_node("TRT_FP4DynamicQuantize", ["x", "factor"], ["x4", "s8"], domain="trt", block_size=16, scale_type=17),
        make_node("DequantizeLinear", ["s8", "factor"], ["scale"], domain="trt"),
        make_node("DequantizeLinear", ["x4", "scale"], ["a"], domain="trt", axis=-1, block_size=16),
        make_node("TRT_FP4QDQ", ["weights"], ["w"], domain="trt", block_size=16),
        make_node("Gemm", ["a", "w"], ["y"], transB=1),
    ]
    expected = through_nvfp4(x, factor) @ through_nvfp4(weights, np.abs(weights).max() / 6 / 448).T
    check(model_of(nodes, x, {"factor": factor, "weights": weights}), x, device, expected, spare=8)


@pytest.mark.parametrize("is_packed", [True, False])
def test_modelopt_mxfp8(is_packed, device):
    x = floats(3, 64)
    x[0, :32] = 0
    if is_packed:
        constants = {"weights": codes(E4M3, 20, 64), "scale": RNG.integers(115, 120, (20, 2), np.uint8)}
        weights = np.float32(constants["weights"]) * np.repeat(np.float32(constants["scale"].view(E8M0)), 32, 1)
    else:
        constants = {"weights": floats(20, 64), "scale": np.float32(1)}
        weights = through_mxfp8(constants["weights"])
    blocks = {"domain": "trt", "axis": -1, "block_size": 32}
    nodes = [
        make_node("TRT_MXFP8DynamicQuantize", ["x"], ["x8", "powers"], output_dtype=17, **blocks),
        make_node("TRT_MXFP8DequantizeLinear", ["x8", "powers"], ["a"], output_dtype=1, **blocks),
        make_node("TRT_MXFP8DequantizeLinear", ["weights", "scale"], ["w"], output_dtype=1, **blocks),
        make_node("Gemm", ["a", "w"], ["y"], transB=1),
    ]
    check(model_of(nodes, x, constants), x, device, through_mxfp8(x) @ weights.T)


def microsoft_model(op, x, constants, **settings):
    node = make_node(op, ["x", *constants], ["y"], domain="com.microsoft", **settings)
    return make_model([node], {"x": x}, constants, ["y"])


@pytest.mark.parametrize("block", [16, 4])
def test_onnx_runtimes_fp4_product(block, device):
    x, weights, scale, bias = floats(2, 64), codes(FP4, 20, 64), codes(E4M3, 20, 64 // block), floats(20)
    halves = weights.view(np.uint8)
    constants = {"codes": halves[:, ::2] | halves[:, 1::2] << 4, "s8": scale.view(np.uint8), "s32": np.float32(2**-9)}
    constants |= {"unused": np.float32(3), "bias": bias}
    expected = x @ (np.float32(weights) * np.repeat(np.float32(scale), block, 1) / 512).T + bias
    model = microsoft_model("MatMulBlockQuantizedFp4Weight", x, constants, block_size=block)
    check(model, x, device, expected, spare=0 if block == 16 else np.inf)


@pytest.mark.parametrize("rounds", [False, True])
def test_onnx_runtimes_fp8_product(rounds, device):
    x, constants = floats(2, 200), {"codes": codes(E4M3, 20, 200), "scale": scales(E4M3, 20, 2)}
    weights = np.float32(constants["codes"]) * np.repeat(constants["scale"], 128, 1)[:, :200]
    expected = (np.float32((x * 8).astype(E4M3)) / 8 if rounds else x) @ weights.T
    constants |= {"step": np.float32(1 / 8)} if rounds else {}
    check(microsoft_model("MatMulBlockQuantizedFp8Weight", x, constants), x, device, expected)


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes(kind, device):
    x = floats(1, 128)
    constants = {"codes": RNG.integers(0, 256, 70 * 64, np.uint8), "scale": np.abs(floats(140))}
    model = microsoft_model("MatMulBnb4", x, constants, K=128, N=70, block_size=64, quant_type=kind)
    check(model, x, device, *ort_session(model).run(None, {"x": x}))


@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.int4])
@pytest.mark.parametrize(
    ("taps", "size", "scale", "settings"),
    [
        ((3, 3), (5, 4), (20,), {"axis": 0}),
        ((3, 3), (1, 1), (20, 2, 3, 3), {"axis": 1, "block_size": 16}),
        ((1, 1), (5, 4), (20,), {"axis": 0}),
        ((5,), (9,), (20,), {"axis": 0}),
    ],
)
def test_convolutions(dtype, taps, size, scale, settings, device):
    nodes = [
        make_node("DequantizeLinear", ["codes", "scale"], ["w"], **settings),
        make_node("Conv", ["x", "w", "bias"], ["y"], pads=[each // 2 for each in 2 * taps]),
    ]
    x = floats(1, 32, *size)
    constants = {"codes": codes(dtype, 20, 32, *taps), "scale": scales(dtype, *scale), "bias": floats(20)}
    check(model_of(nodes, x, constants), x, device)


ROWS = np.int64([[0, 5, -1], [117, 2, 2]])


@pytest.mark.parametrize("dtype", [E4M3, FP4, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize(("shape", "settings"), [((300,), {"axis": 0}), ((300, 3), {"axis": 1, "block_size": 32})])
def test_embeddings(dtype, shape, settings, device):
    constants = {"codes": codes(dtype, 300, 80), "scale": scales(dtype, *shape)}
    if dtype == ml_dtypes.int4:
        constants["zero"] = codes(dtype, *shape)
    nodes = [make_node("DequantizeLinear", list(constants), ["w"], **settings), make_node("Gather", ["w", "x"], ["y"])]
    check(model_of(nodes, ROWS, constants), ROWS, device, spare=1100, tolerance=0)


@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.int4])
def test_rows_that_are_dequantized_after_they_are_gathered(dtype, device):
    nodes = [make_node("Gather", ["codes", "x"], ["rows"]), make_node("DequantizeLinear", ["rows", "scale"], ["y"])]
    model = model_of(nodes, ROWS, {"codes": codes(dtype, 300, 80), "scale": scales(dtype)})
    check(model, ROWS, device, spare=1100, tolerance=0)


def test_gather_block_quantized(device):
    constants = {"codes": codes(ml_dtypes.uint4, 300, 64), "scale": floats(300, 2)}
    node = make_node("GatherBlockQuantized", ["codes", "x", "scale"], ["y"], domain="com.microsoft", block_size=32)
    model = make_model([node], {"x": ROWS}, constants, ["y"])
    check(model, ROWS, device, *ort_session(model).run(None, {"x": ROWS}), spare=100)


@pytest.mark.parametrize(
    ("shape", "scale", "settings", "product"),
    [
        ((32, 16), (32,), {"axis": 0}, "MatMul"),
        ((32, 16), (32, 2), {"axis": 1, "block_size": 8}, "MatMul"),
        ((32, 16), (8, 16), {"axis": 0, "block_size": 4}, "MatMul"),
        ((3, 32, 16), (16,), {"axis": 2}, "MatMul"),
        ((4, 3, 2, 2), (4,), {"axis": 0}, "Conv"),
        ((3, 4, 2, 2), (4,), {"axis": 1}, "ConvTranspose"),
    ],
)
def test_weights_that_no_kernel_unpacks_are_widened(shape, scale, settings, product, device):
    nodes = [
        make_node("DequantizeLinear", ["codes", "scale"], ["w"], **settings),
        make_node(product, ["x", "w"], ["y"]),
    ]
    x = floats(1, 3, 5, 32)
    check(model_of(nodes, x, {"codes": codes(E4M3, *shape), "scale": scales(E4M3, *scale)}), x, device, spare=np.inf)


@pytest.mark.parametrize("dtype", FP8)
def test_codes_that_are_no_numbers(dtype, device):
    weights = np.zeros((8, 256), np.uint8)
    weights[0] = np.arange(256)
    x = np.ones((1, 8), np.float32)
    nodes = [make_node("DequantizeLinear", ["codes", "scale"], ["w"]), make_node("MatMul", ["x", "w"], ["y"])]
    model = model_of(nodes, x, {"codes": weights.view(dtype), "scale": np.float32(1)})
    np.testing.assert_array_equal(run_once(model, {"x": x}, device)[0], np.float32(weights[:1].view(dtype)))


@pytest.mark.filterwarnings("ignore:bf16 is imitated")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 2e-3), ("fp16", 2e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.float8_e5m2, FP4, ml_dtypes.int4])
def test_each_precision_at_free_sizes_and_from_a_file(dtype, precision, tolerance, device, tmp_path):
    weights, scale = codes(dtype, 200, 96), scales(dtype, 96) / 64
    nodes = [make_node("DequantizeLinear", ["codes", "scale"], ["w"]), make_node("MatMul", ["x", "w"], ["y"])]
    model = model_of(nodes, floats(1, 1, 200), {"codes": weights, "scale": scale})
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ["batch", "length"], strict=False):
        dim.dim_param = name
    anybatch.build(model, device=device, precision=precision).save(tmp_path / "m.engine")
    engine = anybatch.load(tmp_path / "m.engine", device=device)
    for length in (1, 70):
        x = floats(3, length, 200) * 16
        assert_same([engine.run(x)["y"]], [x @ (np.float32(weights) * scale)], tolerance)
        assert_batch_rule(engine, x, batches=(3,))
    if device == "cpu":  # A GPU's engine also holds its kernels.
        assert (tmp_path / "m.engine").stat().st_size < stored_bytes(model) + 4096
    if precision == "fp32" or (device != "cpu" and precision != "bf16"):
        assert engine.report["weight_bytes"] == stored_bytes(model)


def test_a_scale_that_does_not_fit_is_refused_at_once():
    model, _ = one_node("DequantizeLinear", codes(E4M3, 4, 32), floats(4, 3), varying=(), axis=1, block_size=8)
    with pytest.raises(anybatch.Error, match="node 'tested'"):
        anybatch.build(model, batch_axis="none").run({})
