"""Models that carry their own scales run in integers, with every kind of zero point."""

import itertools

import numpy as np
import pytest
from onnx.helper import make_node

import anybatch
from helpers import ort_per_sample, ort_session, parse_model, random_array
from onnx_helpers import assert_matches_ort, assert_same, make_model, one_node, run_once

TYPE_PAIRS = [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)]


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.02, shape).astype(np.float32)


def assert_same_codes(model, inputs, device):
    """A result that lies within rounding of a tie may fall on either side."""
    (got,) = run_once(model, inputs, device)
    (expected,) = ort_session(model, unsigned_weights=got.dtype == np.uint8).run(None, inputs)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 10
    assert np.abs(got.astype(int) - expected).max() <= 1
    assert np.mean(got != expected) < 0.01


@pytest.mark.parametrize(("x_type", "w_type"), TYPE_PAIRS)
@pytest.mark.parametrize(("groups", "per_filter"), list(itertools.product([1, 2, 8], [False, True])))
def test_qlinear_conv(device, x_type, w_type, groups, per_filter):
    rng = np.random.default_rng(groups)
    each = (8,) if per_filter else ()
    x = [codes(rng, x_type, 1, 8, 9, 9), scales(rng), codes(rng, x_type)]
    w = [codes(rng, w_type, 8, 8 // groups, 3, 3), scales(rng, *each), np.full(each, codes(rng, w_type))]
    y = [np.float32(0.3), codes(rng, x_type) // 2]
    bias = rng.integers(-9000, 9000, 8, np.int32)
    assert_same_codes(
        *one_node("QLinearConv", *x, *w, *y, bias, group=groups, pads=[1, 2, 0, 1], strides=[1, 2]), device
    )


@pytest.mark.parametrize(("x_type", "w_type"), TYPE_PAIRS)
@pytest.mark.parametrize("varying", [(0,), (0, 2), (0, 1, 2, 3)])
def test_integer_products_are_exact(device, x_type, w_type, varying):
    rng = np.random.default_rng(0)
    a, b, a_zero, b_zero = (
        codes(rng, x_type, 2, 5, 70),
        codes(rng, w_type, 70, 6),
        codes(rng, x_type),
        codes(rng, w_type, 6),
    )
    got = run_once(*one_node("MatMulInteger", a, b, a_zero, b_zero, varying=varying), device)
    assert_same(got, [(a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)])

    x, w, w_zero = codes(rng, x_type, 1, 4, 6, 6), codes(rng, w_type, 6, 2, 3, 3), codes(rng, w_type, 6)
    settings = {"group": 2, "pads": [1, 1, 1, 1]}
    exact, inputs = one_node("Conv", np.float32(x) - a_zero, np.float32(w) - w_zero[:, None, None, None], **settings)
    got = run_once(*one_node("ConvInteger", x, w, a_zero, w_zero, varying=varying, **settings), device)
    assert_same(got, [np.int32(ort_session(exact).run(None, inputs)[0])])


@pytest.mark.parametrize(("x_type", "w_type"), TYPE_PAIRS)
@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "axis", "settings"),
    [
        ("Conv", (1, 4, 7, 7), (6, 4, 3, 3), 0, {"pads": [1, 1, 1, 1]}),
        ("Conv", (1, 4, 9), (6, 4, 3), 1, {}),  # Scales along the summed axis leave no integer form.
        ("MatMul", (2, 3, 20), (20, 6), 1, {}),
        ("Gemm", (3, 20), (6, 20), 0, {"transB": 1}),
    ],
)
def test_product_of_dequantized_operands(device, x_type, w_type, op, x_shape, w_shape, axis, settings):
    rng = np.random.default_rng(0)
    inputs = {"xq": codes(rng, x_type, *x_shape)}
    constants = {
        "xs": scales(rng),
        "xz": codes(rng, x_type),
        "wq": codes(rng, w_type, *w_shape),
        "b": scales(rng, 6) * 99,
    }
    constants |= {"ws": scales(rng, w_shape[axis]), "wz": codes(rng, w_type, w_shape[axis])}
    nodes = [
        make_node("DequantizeLinear", ["xq", "xs", "xz"], ["x"]),
        make_node("DequantizeLinear", ["wq", "ws", "wz"], ["w"], axis=axis),
        make_node(op, ["x", "w"] if op == "MatMul" else ["x", "w", "b"], ["y"], **settings),
    ]
    assert_matches_ort(make_model(nodes, inputs, constants, ["y"]), inputs, device)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_microsoft_operators(device, dtype):
    rng = np.random.default_rng(0)
    a, b = ([codes(rng, dtype, 2, 16, 5, 5), scales(rng), codes(rng, dtype) // 2] for _ in range(2))
    y = [np.float32(0.021), a[2]]
    fine = [np.float32(1 / 256), dtype(np.iinfo(dtype).min)]
    matrices = [codes(rng, dtype, 9, 30), *a[1:], codes(rng, np.int8, 8, 30), scales(rng, 8), np.zeros(8, np.int8)]
    for op, operands, settings in [
        ("QLinearAdd", a + b + y, {}),
        ("QLinearMul", a + b + y, {}),
        ("QLinearSigmoid", a + fine, {}),
        ("QLinearLeakyRelu", a + y, {"alpha": 0.1}),
        ("QLinearAveragePool", a + y, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("QLinearGlobalAveragePool", [*a, np.float32(0.011), a[2]], {"channels_last": 0}),
        ("QLinearConcat", y + a + b, {"axis": 1, "varying": (2, 5)}),
        ("QGemm", [*matrices, rng.integers(-999, 999, 8, np.int32), np.float32(0.2), a[2]], {"transB": 1}),
    ]:
        assert_same_codes(*one_node(op, *operands, domain="com.microsoft", **settings), device)


@pytest.mark.parametrize("largest", [64, 65, 127])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_largest_products_of_small_and_large_weights_are_exact(largest, dtype):
    """Weights of up to 64 may be summed in pairs of 16 bits, where any larger would saturate."""
    rng = np.random.default_rng(largest)
    x = rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max], (13, 70)).astype(dtype)
    weights = rng.choice([-largest, largest], (70, 21)).astype(np.int8)
    assert_same(run_once(*one_node("MatMulInteger", x, weights)), [x.astype(np.int32) @ weights.astype(np.int32)])


@pytest.mark.parametrize("scales", [(), (21,)])
@pytest.mark.parametrize("rows", [1, 9])
def test_a_dynamically_quantized_layer_gives_each_sample_its_own_scale(scales, rows):
    rng = np.random.default_rng(rows)
    model = parse_model(
        f"""layer (float[1, {rows}, 40] x) => (float[1, {rows}, 21] y) {{
          codes, scale, zero = DynamicQuantizeLinear(x)
          sums = MatMulInteger(codes, weights, zero)
          reals = Cast<to = 1>(sums)
          both = Mul(scale, weight_scale)
          scaled = Mul(reals, both)
          y = Add(scaled, bias)
        }}""",
        weights=rng.integers(-64, 65, (40, 21)).astype(np.int8),
        weight_scale=np.float32(rng.uniform(0.01, 0.02, scales)),
        bias=random_array(21),
    )
    x = random_array(5, rows, 40) * np.float32([1, 30, 0.1, 4, 2])[:, None, None]
    assert_same([anybatch.build(model, device="cpu").run(x)["y"]], [ort_per_sample(model, x)["y"]])
