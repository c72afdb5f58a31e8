"""Plugins, early opsets and withdrawn operators, each against the standard operators that mean the same."""

import numpy as np
import onnx
import pytest

import anybatch
from helpers import ort_session, parse_model
from onnx_helpers import assert_matches_ort, assert_same, one_node, run_once

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def standard(op, *operands, **settings):
    model, inputs = one_node(op, *operands, **settings)
    return ort_session(model).run(None, inputs)[0]


def check(device, expected, op, *operands, **settings):
    assert_same(run_once(*one_node(op, *operands, **settings), device), [expected])


def test_grid_sampler(device):
    x, grid = floats(2, 3, 5, 6), floats(2, 4, 3, 2)
    expected = standard("GridSample", x, grid, mode="nearest", padding_mode="reflection", align_corners=1)
    check(
        device,
        expected,
        "grid_sampler",
        x,
        grid,
        interpolation_mode=1,
        padding_mode=2,
        align_corners=1,
        domain="mmdeploy",
    )


def test_deformable_convolutions(device):
    x, w, bias, offsets, mask = (
        floats(2, 4, 7, 6),
        floats(6, 2, 3, 3),
        floats(6),
        floats(2, 36, 4, 4),
        floats(2, 18, 4, 4),
    )
    plain = {"strides": [2, 1], "pads": [1, 0, 1, 0], "group": 2, "offset_group": 2}
    own = {"stride": [2, 1], "dilation": [1, 1], "groups": 2, "deform_groups": 2, "domain": "mmdeploy"}
    expected = standard("DeformConv", x, w, offsets, **plain)
    check(device, expected, "MMCVDeformConv2d", x, offsets, w, padding=[1, 1, 0, 0], **own)
    expected = standard("DeformConv", x, w, offsets, bias, mask, **plain)
    check(device, expected, "MMCVModulatedDeformConv2d", x, offsets, mask, w, bias, padding=[1, 0], **own)


def test_deformable_attention(device):
    levels, starts = np.int32([[4, 3], [2, 2]]), np.int32([0, 12])
    values, points, weights = floats(2, 16, 2, 3), floats(2, 5, 2, 2, 4, 2) / 3 + 0.5, floats(2, 5, 2, 2, 4)
    expected = np.zeros((2, 5, 2, 3), np.float32)
    for index in np.ndindex(weights.shape):
        image, query, head, level, _ = index
        height, width = levels[level]
        x, y = points[index] * (width, height) - 0.5
        for row, column in np.ndindex(height, width):
            share = max(1 - abs(row - y), 0) * max(1 - abs(column - x), 0) * weights[index]
            expected[image, query, head] += share * values[image, starts[level] + row * width + column, head]
    operands = values, levels, starts, points, weights
    check(device, expected, "MultiscaleDeformableAttnPlugin_TRT", *operands, varying=(0, 3, 4))
    check(
        device,
        expected.reshape(2, 5, 6),
        "MMCVMultiScaleDeformableAttention",
        *operands,
        im2col_step=64,
        domain="mmdeploy",
    )


REGIONS = np.float32([[1, 2, 3, 60, 50], [0, 4, 4, 12, 14], [1, 10, 5, 40, 30], [0, 0, 20, 9, 30]])
BINS = {"output_height": 2, "output_width": 3, "sampling_ratio": 2}


def pooled(features, regions, scale, **settings):
    return standard(
        "RoiAlign", features, regions[:, 1:], np.int64(regions[:, 0]), spatial_scale=scale, **BINS, **settings
    )


@pytest.mark.parametrize(("aligned", "centres"), [(0, "output_half_pixel"), (1, "half_pixel")])
def test_roi_align(device, aligned, centres):
    x = floats(2, 3, 16, 16)
    expected = pooled(x, REGIONS, 0.25, coordinate_transformation_mode=centres)
    check(
        device,
        expected,
        "MMCVRoiAlign",
        x,
        REGIONS,
        spatial_scale=0.25,
        aligned=aligned,
        mode="avg",
        domain="mmcv",
        **BINS,
    )
    operands = x, REGIONS[:, 1:], np.int32(REGIONS[:, 0])
    check(
        device,
        expected,
        "ROIAlign_TRT",
        *operands,
        spatial_scale=0.25,
        coordinate_transformation_mode=aligned,
        mode=1,
        **BINS,
    )


def test_roi_align_of_several_levels(device):
    strides = [2.0, 4.0, 8.0, 16.0]
    maps = [floats(2, 3, 64 // int(stride), 64 // int(stride)) for stride in strides]
    levels = [2, 0, 1, 0]  # Their sides are about 52, 9, 27 and 9.
    expected = np.concatenate([pooled(maps[k], REGIONS[i : i + 1], 1 / strides[k]) for i, k in enumerate(levels)])
    settings = {"featmap_strides": strides, "finest_scale": 10, "roi_scale_factor": -1.0, "aligned": 1, "pool_mode": 1}
    check(
        device,
        expected,
        "MMCVMultiLevelRoiAlign",
        REGIONS,
        *maps,
        varying=range(5),
        domain="mmdeploy",
        **settings,
        **BINS,
    )


def test_norms(device):
    x, gamma, beta = floats(2, 4, 3, 5), floats(4), floats(4)
    expected = standard("InstanceNormalization", x, gamma, beta, epsilon=0.1)
    check(device, expected, "TRTInstanceNormalization", x, gamma, beta, epsilon=0.1, domain="mmdeploy")
    settings = {"scales": gamma.tolist(), "bias": onnx.numpy_helper.from_array(beta), "relu": 1, "alpha": 0.25}
    check(device, np.maximum(expected, expected / 4), "InstanceNormalization_TRT", x, epsilon=0.1, **settings)
    expected = standard("GroupNormalization", x, gamma, beta, num_groups=2, epsilon=0.1)
    check(device, expected, "GroupNormalizationPlugin", x, gamma, beta, num_groups=2, eps=0.1)


def test_helpers_of_mmdeploy(device):
    x, indices = floats(2, 6, 4), np.int32([[5, 0, 2], [1, 1, 3]])
    check(device, np.take_along_axis(x, indices[..., None], 1), "GatherTopk", x, indices, domain="mmdeploy")
    expected = standard("Resize", x[None], None, np.float32([1, 1, 2, 3]), mode="cubic")
    check(
        device, expected, "TRTBicubicInterpolate", x[None], scale_factor=[2.0, 3.0], align_corners=0, domain="mmdeploy"
    )


def test_nms_tells_where_its_boxes_were(device):
    boxes = np.float32([[[0, 0, 2, 2], [5, 5, 7, 7], [0, 0, 2, 2.1]]])[:, :, None]
    scores = np.float32([[[0.6, 0], [0, 0.7], [0.9, 0]]])
    settings = {"num_classes": 2, "topk": -1, "keep_topk": 3, "iou_threshold": 0.5, "score_threshold": 0.1}
    model = one_node(
        "TRTBatchedNMS", boxes, scores, varying=(0, 1), outputs=3, return_index=1, domain="mmdeploy", **settings
    )
    rows = np.float32([[[0, 0, 2, 2.1, 0.9], [5, 5, 7, 7, 0.7], [0] * 5]])
    assert_same(run_once(*model, device), [rows, np.int32([[0, 1, -1]]), np.int32([[2, 1, -1]])])


def test_weights_that_modelopt_has_not_packed(device):
    weights = floats(6, 8)
    scale = np.abs(weights).max(1, keepdims=True) / 7
    check(
        device,
        np.round(weights / scale) * scale,
        "DequantizeLinear",
        weights,
        scale,
        axis=0,
        block_size=8,
        domain="trt",
    )


X = floats(2, 3, 4, 4)
ROW = floats(3)
PLANES = ROW[:, None, None]


@pytest.mark.parametrize(
    ("expected", "op", "operands", "settings"),
    [
        (X - PLANES, "Sub", [ROW], {"broadcast": 1, "axis": 1}),
        (X * X[0, 0], "Mul", [X[0, 0]], {"broadcast": 1}),
        (np.where(X < 0, X * PLANES, X), "PRelu", [ROW], {}),
        (X.reshape(2, 48), "Reshape", [], {"shape": [0, -1], "consumed_inputs": [0]}),
        (np.float64(X), "Cast", [], {"to": "DOUBLE"}),
        (np.concatenate([X, -X], 1), "Concat", [-X], {}),
        (np.tile(X, (1, 1, 3, 1)), "Tile", [np.int64(3), np.int64(2)], {}),
        (np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)]), "Pad", [], {"paddings": [0, 0, 1, 0, 0, 0, 0, 2]}),
        (X.repeat(2, 2).repeat(3, 3), "Upsample", [], {"height_scale": 2.0, "width_scale": 3.0}),
        (X, "Dropout", [], {"is_test": 1, "ratio": 0.5}),
        (X * 3, "Scale", [], {"scale": 3.0}),
        (np.full((*X.shape, 2), np.float32(7)), "ConstantFill", [], {"value": 7.0, "extra_shape": [2]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_first_opset(device, expected, op, operands, settings):
    check(device, expected, op, X, *operands, opset=1, **settings)


@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        ("Crop", [], {"border": [1, 0, 0, 0], "scale": [3, 2]}),
        ("DynamicSlice", [np.int64([1]), np.int64([3]), np.int64([2])], {}),
        ("MeanVarianceNormalization", [], {"across_channels": 1}),
        ("ParametricSoftplus", [], {"alpha": 2.0, "beta": 0.5}),
        ("ScaledTanh", [], {"alpha": 2.0, "beta": 0.5}),
    ],
)
def test_withdrawn(device, op, operands, settings):
    assert_matches_ort(*one_node(op, X[:1], *operands, opset=8, **settings), device)


def test_a_size_of_zero_is_free(device):
    engine = anybatch.build(parse_model("m (float[0, 0, 2] x) => (float[0, 0, 2] y) { y = Neg(x) }"), device=device)
    for x in (floats(3, 4, 2), floats(1, 7, 2)):
        np.testing.assert_array_equal(engine.run(x)["y"], -x)
