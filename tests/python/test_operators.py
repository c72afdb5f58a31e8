"""Operators with many settings, each drawn at random from a seed and compared with ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import helper

import anybatch
from helpers import ort_session, random_array
from onnx_helpers import assert_matches_ort, assert_same, make_model, one_node, run_once


def draws(count):
    return (np.random.default_rng(seed) for seed in range(count))


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def whole(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv(device, rank):
    for rng in draws(10):
        groups, channels, filters = whole(rng, 1, 3, 3)
        x = floats(rng, 2, groups * channels, *whole(rng, 7, 10, rank))
        w = floats(rng, groups * filters, channels, *whole(rng, 1, 3, rank))
        padding = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID", "", "", ""])
        settings = {"auto_pad": padding}
        if not padding:
            settings = {"pads": whole(rng, 0, 2, 2 * rank), "dilations": whole(rng, 1, 2, rank)}
        varying = (0, 1) if rng.random() < 0.2 else (0,)
        model = one_node(
            "Conv", x, w, floats(rng, len(w)), varying=varying, group=groups, strides=whole(rng, 1, 3, rank), **settings
        )
        assert_matches_ort(*model, device)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_transpose(device, rank):
    for rng in draws(10):
        groups, channels, filters = whole(rng, 1, 3, 3)
        strides = whole(rng, 1, 3, rank)
        x = floats(rng, 2, groups * channels, *whole(rng, 4, 6, rank))
        w = floats(rng, groups * channels, filters, *whole(rng, 1, 4, rank))
        settings = {"pads": whole(rng, 0, 1, 2 * rank), "dilations": whole(rng, 1, 2, rank)}
        extra = [int(rng.integers(stride)) for stride in strides]
        model = one_node(
            "ConvTranspose",
            x,
            w,
            floats(rng, groups * filters),
            group=groups,
            strides=strides,
            output_padding=extra,
            **settings,
        )
        assert_matches_ort(*model, device)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pooling(device, op):
    for rng in draws(15):
        rank = int(rng.integers(1, 4))
        kernel = whole(rng, 2, 3, rank)
        settings = {
            "strides": whole(rng, 1, 3, rank),
            "pads": whole(rng, 0, 1, 2 * rank),
            "ceil_mode": int(rng.integers(2)),
        }
        if op == "MaxPool":
            settings |= {"outputs": 2, "dilations": whole(rng, 1, 2, rank), "storage_order": int(rng.integers(2))}
        if op == "AveragePool":
            settings["count_include_pad"] = int(rng.integers(2))
        assert_matches_ort(
            *one_node(op, floats(rng, 2, 3, *whole(rng, 6, 9, rank)), kernel_shape=kernel, **settings), device
        )


@pytest.mark.parametrize(
    "transform",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"],
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(device, mode, transform):
    for rng in draws(4):
        x = floats(rng, 1, 2, *whole(rng, 4, 12, 2))
        scales = np.float32([1, 1, *rng.choice([0.3, 0.5, 0.8, 1.5, 2, 3], 2)])
        # No length stays as it is, because ONNX Runtime then ignores the crop box.
        sizes = np.int64([1, 2, *(rng.choice(np.setdiff1d(range(1, 21), length)) for length in x.shape[2:])])
        target = (scales, None) if rng.random() < 0.5 else (None, sizes)
        settings = {"nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])}
        box = None
        if transform == "tf_crop_and_resize":
            box = np.float32([0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2)])
            settings["extrapolation_value"] = 7.0
        elif mode == "cubic":
            settings |= {"exclude_outside": int(rng.integers(2)), "cubic_coeff_a": -0.5}
        assert_matches_ort(
            *one_node("Resize", x, box, *target, mode=mode, coordinate_transformation_mode=transform, **settings),
            device,
        )


@pytest.mark.parametrize("scales", [[1, 1, 0.6, 2.5], [1, 1.7, 0.6, 1]], ids=["channels first", "channels last"])
def test_resize_of_a_constant_as_in_a_host_step(scales):
    x, scales = floats(np.random.default_rng(0), 30, 20, 21, 22), np.float32(scales)
    expected = ort_session(one_node("Resize", x, None, scales, mode="linear")[0]).run(None, {"in0": x})
    nodes = [
        helper.make_node("Resize", ["x", "", "scales"], ["resized"], mode="linear"),
        helper.make_node("Mul", ["resized", "one"], ["y"]),
    ]
    inputs = {"one": np.ones(1, np.float32)}
    assert_same(run_once(make_model(nodes, inputs, {"x": x, "scales": scales}, ["y"], 21), inputs), expected)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric"])
def test_nearest_resize_at_exact_halves(device, transform, rounding):
    settings = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    for size, target in [(14, 19), (14, 9), (7, 18), (26, 11), (13, 22), (15, 26), (27, 14), (28, 23)]:
        x = np.arange(size, dtype=np.float32).reshape(1, 1, 1, size)
        assert_matches_ort(*one_node("Resize", x, None, None, np.int64([1, 1, 1, target]), **settings), device)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_early_opsets(device, op, opset, mode):
    for scale in (2, 1.7) if op == "Upsample" else (2, 0.6):
        assert_matches_ort(
            *one_node(op, random_array(1, 2, 7, 9), np.float32([1, 1, scale, scale]), mode=mode, opset=opset), device
        )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 3)])
def test_grid_sample(device, mode, rank, padding):
    for corners, rng in enumerate(draws(2)):
        reach = 1 if mode == "cubic" else 3  # Outside the image, ONNX Runtime's cubic mode departs from PyTorch's.
        x = floats(rng, 2, 3, *whole(rng, 3, 7, rank))
        grid = rng.uniform(-reach, reach, (2, *whole(rng, 3, 6, rank), rank)).astype(np.float32)
        assert_matches_ort(
            *one_node("GridSample", x, grid, varying=(0, 1), mode=mode, padding_mode=padding, align_corners=corners),
            device,
        )


def test_grid_sample_stays_inside_the_image_for_any_grid(device):
    grid = np.float32([[[[np.nan, 0], [np.inf, -np.inf], [1e30, 0], [-1, -1]]]])
    x = random_array(1, 1, 3, 3)
    (y,) = run_once(*one_node("GridSample", x, grid, varying=(0, 1), align_corners=1), device)
    assert y.ravel().tolist() == [0, 0, 0, x[0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("mode", "ratio", "transform"), list(itertools.product(["avg", "max"], [0, 2], ["half_pixel", "output_half_pixel"]))
)
def test_roi_align(device, mode, ratio, transform):
    rng = np.random.default_rng(0)
    corners = rng.uniform(-4, 20, (9, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.uniform(0.2, 15, (9, 2))]))
    settings = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    model = one_node(
        "RoiAlign",
        floats(rng, 2, 3, 11, 13),
        boxes,
        rng.integers(0, 2, 9),
        varying=(0, 1),
        mode=mode,
        coordinate_transformation_mode=transform,
        **settings,
    )
    assert_matches_ort(*model, device)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {"clip": 0.8})],
)
def test_recurrent(device, op, gates, settings, direction):
    rng = np.random.default_rng(0)
    ways, width = 1 + (direction == "bidirectional"), gates * 5
    operands = [
        floats(rng, 4, 3, 6),
        floats(rng, ways, width, 6),
        floats(rng, ways, width, 5),
        floats(rng, ways, 2 * width),
    ]
    operands += [np.int32([4, 1, 3]), floats(rng, ways, 3, 5)]
    if op == "LSTM":
        operands += [floats(rng, ways, 3, 5), floats(rng, ways, 15)]
    model = one_node(
        op, *operands, varying=(0, 4), outputs=2 + (op == "LSTM"), hidden_size=5, direction=direction, **settings
    )
    assert_matches_ort(*model, device)


def test_max_roi_pool(device):
    rng = np.random.default_rng(0)
    corners = rng.uniform(-6, 24, (12, 2))
    boxes = np.float32(np.hstack([rng.integers(0, 2, (12, 1)), corners, corners + rng.uniform(0, 15, (12, 2))]))
    model = one_node(
        "MaxRoiPool", floats(rng, 2, 3, 11, 13), boxes, varying=(0, 1), pooled_shape=[2, 4], spatial_scale=0.5
    )
    assert_matches_ort(*model, device)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("Conv", [(1, 4, 6, 6), (5, 4, 3, 3), (5,)]),
        ("ConvTranspose", [(1, 4, 3, 3), (4, 5, 2, 2), (5,)]),
        ("Gemm", [(3, 40), (40, 5), (5,)]),
    ],
)
def test_float16_products_are_rounded_once(device, op, shapes):
    operands = [random_array(*shape, seed=i, dtype=np.float16) for i, shape in enumerate(shapes)]
    exact, inputs = one_node(op, *map(np.float32, operands))
    (got,) = run_once(*one_node(op, *operands), device)
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, ort_session(exact).run(None, inputs)[0], rtol=2**-11, atol=1e-5)


def test_sequence_too_long_to_unroll(device):
    x, w, r = random_array(600, 1, 3), random_array(1, 16, 3, seed=1), random_array(1, 16, 4, seed=2) / 4
    assert_matches_ort(*one_node("LSTM", x, w, r, outputs=3, hidden_size=4), device)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqc,bchw->bqhw", [(1, 3, 4), (1, 4, 5, 2)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,j->i", [(3, 3, 4), (4,)]),
        ("i,j->ji", [(3,), (4,)]),
        ("aB,Ba", [(3, 4), (4, 3)]),
        ("ij,ij->ij", [(1, 4), (3, 1)]),
    ],
)
def test_einsum(device, equation, shapes):
    operands = [random_array(*shape, seed=i) for i, shape in enumerate(shapes)]
    got = run_once(*one_node("Einsum", *operands, varying=range(len(shapes)), equation=equation), device)
    assert_same(got, [np.asarray(np.einsum(equation, *operands))])


def test_slice():
    x = random_array(6)
    bounds = [-(2**63), -6, -2, 0, 3, 6, 2**63 - 2]
    for start, end, step in itertools.product(bounds[1:], bounds, [-7, -2, 1, 4]):
        got = run_once(*one_node("Slice", x, *np.int64([[start], [end], [0], [step]])))
        assert_same(got, [x[start:end:step]], note=f"{start}:{end}:{step}")
    assert_matches_ort(*one_node("Slice", x, *np.int64([[3], [2**63 - 1], [0], [-1]])), "cpu")


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(device, mode):
    x = random_array(3, 4)
    got = run_once(*one_node("Pad", x, np.int64([2, 7, 5, 0]), mode=mode), device)
    assert_same(got, [np.pad(x, [(2, 5), (7, 0)], mode)])


@pytest.mark.parametrize("varying", [(0,), (0, 1)])
def test_elements_picked_in_whole_rows(device, varying):
    x, updates = random_array(2, 5, 3, 2), random_array(2, 2, 3, 2, seed=1)
    indices = np.broadcast_to(np.int64([[4, 0], [-2, 1]])[..., None, None], updates.shape)
    assert_matches_ort(*one_node("GatherElements", x, indices, varying=varying, axis=1), device)
    assert_matches_ort(*one_node("ScatterElements", x, indices, updates, varying=varying, axis=1), device)


def test_softmax_of_early_opsets_takes_all_trailing_axes(device):
    assert_matches_ort(*one_node("Softmax", random_array(2, 3, 4), opset=11), device)


def test_softplus_keeps_its_digits(device):
    x = np.linspace(-60, 60, 2001, dtype=np.float32)
    np.testing.assert_allclose(
        run_once(*one_node("Softplus", x), device)[0], np.logaddexp(x.astype(float), 0), rtol=1e-5
    )


def test_index_out_of_range_names_the_node(device):
    with pytest.raises(anybatch.Error, match="tested"):
        run_once(*one_node("Gather", random_array(4, 2), np.int64([1, 4]), varying=(0, 1)), device)


TRAINING = [(9, {"outputs": 5}), (14, {"outputs": 3, "training_mode": 1}), (15, {"outputs": 3, "training_mode": 1})]


@pytest.mark.parametrize(("opset", "form"), TRAINING)
def test_batch_norm_in_training_mode(device, opset, form):
    for rng, shape in zip(draws(3), [(1, 3, 40), (4, 3, 5, 6), (7, 3)], strict=True):
        operands = floats(rng, *shape) * 2 + 1, *np.abs(floats(rng, 4, 3))
        assert_matches_ort(*one_node("BatchNormalization", *operands, opset=opset, momentum=0.8, **form), device)


def test_any_statistic_that_is_asked_for_makes_an_early_batch_norm_train(device):
    model, inputs = one_node("BatchNormalization", random_array(4, 3, 5), *random_array(4, 3) ** 2, opset=9, outputs=5)
    expected = ort_session(model).run(["out0", "out3", "out4"], inputs)
    model.graph.node[0].output[1:3] = "", ""
    del model.graph.output[1:3]
    assert_same(run_once(model, inputs, device), expected)


def test_a_batch_norm_in_training_mode_keeps_samples_apart(device):
    x = random_array(4, 3, 5) * [[[1]], [[2]], [[3]], [[4]]]
    model, _ = one_node("BatchNormalization", np.float32(x), *random_array(4, 3) ** 2, outputs=3, training_mode=1)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    alone = [ort_session(model).run(["out0"], {"in0": np.float32([row])})[0] for row in x]
    with pytest.warns(UserWarning, match="rows of a batch change each other"):
        assert_same([anybatch.build(model, device=device).run(np.float32(x))["out0"]], [np.concatenate(alone)])


@pytest.mark.parametrize("length", [20, 400])
def test_the_first_and_last_bins_of_a_real_signal_are_real(device, length):
    (spectrum,) = run_once(*one_node("DFT", random_array(5, length, 1), onesided=1), device)
    assert not spectrum[:, [0, -1], 1].any()
