"""Graphs whose work depends on the data: each sample takes its own branches, trips and sizes."""

import numpy as np
import onnx
import pytest

import anybatch
from helpers import ort_session, parse_model, random_array
from onnx_helpers import assert_same, rows_of


def assert_each_sample_matches(model, x, device):
    """Gives ONNX Runtime's results, sample by sample."""
    session, engine = ort_session(model), anybatch.build(model, device=device, batch_axis="new")
    expected = [session.run(None, {"x": sample}) for sample in x]

    def rows(samples):
        outputs = engine.run(samples)
        return list(zip(*(rows_of(outputs, output.name) for output in model.graph.output), strict=True))

    for i, row in enumerate(rows(x)):
        assert_same(row, expected[i], note=f"sample {i}")
        assert [y.tobytes() for y in row] == [y.tobytes() for y in rows(x[i : i + 1])[0]]
    return expected


def test_samples_take_different_branches(device):
    model = parse_model(
        """g (float[4] x) => (float[n] y) {
          total = ReduceSum <keepdims = 0> (x)
          positive = Greater(total, zero)
          y = If (positive) <
            then_branch = a () => (float[8] twice) { twice = Concat <axis = 0> (x, x) },
            else_branch = b () => (float[4] scaled) { scaled = Mul(x, total) }>
        }""",
        zero=np.float32(0),
    )
    expected = assert_each_sample_matches(model, random_array(6, 4), device)
    assert {len(y) for (y,) in expected} == {4, 8}


def test_branch_with_a_convolution_runs_on_the_device(device):
    model = parse_model(
        """g (float[1, 4, 8, 8] x) => (float[1, c, h, w] y) {
          total = ReduceSum <keepdims = 0> (x)
          positive = Greater(total, zero)
          y = If (positive) <
            then_branch = a () => (float[1, 6, 6, 6] wide) { wide = Conv(x, filters) },
            else_branch = b () => (float[1, 4, 8, 8] same) { same = Neg(x) }>
        }""",
        zero=np.float32(0),
        filters=random_array(6, 4, 3, 3),
    )
    expected = assert_each_sample_matches(model, random_array(6, 1, 4, 8, 8), device)
    assert {y.shape[1] for (y,) in expected} == {4, 6}


def test_crop_and_resize_as_the_loop_that_tf2onnx_writes(device):
    model = parse_model(
        """g (float[2, 9, 8, 4] x) => (float[n, 3, 5, 4] y) {
          corners = Reshape(x, rows_of_four)
          boxes = Sigmoid(corners)
          y = Loop (count, yes) <body = b (int64[1] i, bool go) => (bool still, float[3, 5, 4] crop) {
            still = Identity(go)
            next = Add(i, one)
            owner = Gather(owners, i)
            after = Add(owner, one)
            image = Slice(x, owner, after, zero)
            planes = Transpose <perm = [0, 3, 1, 2]> (image)
            box = Gather(boxes, i)
            pairs = Reshape(box, two_by_two)
            ends = Concat <axis = 1> (whole, pairs)
            roi = Reshape(ends, flat)
            resized = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">
                             (planes, roi, "", size)
            pixels = Transpose <perm = [0, 2, 3, 1]> (resized)
            crop = Squeeze(pixels, zero)
          }>
        }""",
        count=np.int64(7),
        yes=np.bool_(True),
        owners=np.int64([0, 0, 0, 1, 1, 0, 1]),
        whole=np.float32([[0, 0], [1, 1]]),
        size=np.int64([1, 4, 3, 5]),
        rows_of_four=np.int64([-1, 4]),
        two_by_two=np.int64([2, 2]),
        flat=np.int64([-1]),
        zero=np.int64([0]),
        one=np.int64([1]),
    )
    assert_each_sample_matches(model, random_array(3, 2, 9, 8, 4), device)


def test_samples_take_different_trip_counts(device):
    model = parse_model(
        """g (float[2] x) => (float[2] y, float[n, 2] steps) {
          top = ReduceMax <keepdims = 0> (x)
          small = Less(top, bound)
          y, steps = Loop ("", small, x) <body = b (int64 i, bool go, float[2] v) => (bool more, w, float[2] seen) {
            w = Add(v, x)
            seen = Identity(v)
            high = ReduceMax <keepdims = 0> (w)
            more = Less(high, bound)
          }>
        }""",
        bound=np.float32(10),
    )
    expected = assert_each_sample_matches(model, np.float32([[1, 3], [11, 2], [0.1, 0.2], [6, 1]]), device)
    assert [len(steps) for _, steps in expected][:2] == [3, 0]


@pytest.mark.parametrize("trips", [3, 100])
def test_loop_with_an_if_inside_and_a_sequence(device, trips):
    model = parse_model(
        """g (float[3] x) => (float[n, 3] y) {
          none = SequenceEmpty <dtype = 1> ()
          all = Loop (trips, yes, none) <body = b (int64 i, bool go, seq(float) some) => (bool still, seq(float) more) {
            still = Identity(go)
            rest = Mod(i, two)
            odd = Cast <to = 9> (rest)
            step = Cast <to = 1> (i)
            next = If (odd) <then_branch = t () => (float[3] p) { p = Mul(x, step) },
                             else_branch = e () => (float[3] s) { s = Add(x, step) }>
            more = SequenceInsert(some, next)
          }>
          y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
        }""",
        trips=np.int64(trips),
        yes=np.bool_(True),
        two=np.int64(2),
    )
    assert_each_sample_matches(model, random_array(3, 3), device)


def test_scan_backwards_along_an_inner_axis(device):
    model = parse_model(
        """g (float[2, 5] x) => (float[2] last, float[2, 5] sums) {
          last, sums = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                                        scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] state, float[2] column) => (float[2] next, float[2] shown) {
              next = Add(state, column)
              shown = Tanh(next)
            }>
        }""",
        start=np.float32([1, 2]),
    )
    assert_each_sample_matches(model, random_array(3, 2, 5), device)


def test_two_stage_detector_with_heavy_work_after_a_host_step(device):
    model = parse_model(
        """g (float[6, 32, 12, 12] x) => (float[n, 64] features, int64[k] best) {
          scores = ReduceMean <axes = [1, 2, 3], keepdims = 0> (x)
          kept = Greater(scores, zero)
          places = NonZero(kept)
          rows = Squeeze(places, first)
          regions = Gather(x, rows)
          hidden = Conv <pads = [1, 1, 1, 1]> (regions, w)
          pooled = GlobalMaxPool(hidden)
          count = Shape(rows)
          flat = Concat <axis = 0> (count, width)
          features = Reshape <allowzero = 1> (pooled, flat)
          column = Gather <axis = 1> (features, index)
          strong = Greater(column, bar)
          best = Compress(rows, strong)
        }""",
        zero=np.float32(0),
        first=np.int64([0]),
        w=random_array(64, 32, 5, 5, seed=1) / 30,
        width=np.int64([64]),
        index=np.int64(0),
        bar=np.float32(2.3),
    )
    x = random_array(5, 6, 32, 12, 12)
    for sample, count in enumerate([6, 0, 5, 1, 5]):
        x[sample] += np.where(np.roll(np.arange(6), sample) < count, 0.1, -0.1)[:, None, None, None]
    expected = assert_each_sample_matches(model, x, device)
    assert [len(features) for features, _ in expected] == [6, 0, 5, 1, 5]


def test_endless_loop_is_stopped():
    model = parse_model(
        """g (float[1] x) => (float[1] y) {
          y = Loop ("", yes, x) <body = b (int64 i, bool go, float[1] v) => (bool go, float[1] v) {}>
        }""",
        yes=np.bool_(True),
    )
    with pytest.raises(anybatch.Error, match="limit of 100000 trips"):
        anybatch.build(model, device="cpu").run(np.float32([1]))


def test_functions_with_attributes_defaults_and_nested_calls(device):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[5] x) => (float[5] y) {
          a = local.Twice <slope = 0.5> (x)
          y = local.Leak(a)
        }
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.25> (x) => (y) {
          y = LeakyRelu <alpha: float = @slope> (x)
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice <slope> (x) => (y) {
          a = local.Leak <slope: float = @slope> (x)
          y = local.Leak <slope: float = @slope> (a)
        }"""
    )
    x = random_array(3, 5)
    assert_same([anybatch.build(model, device=device, batch_axis="new").run(x)["y"]], [np.where(x < 0, x / 16, x)])
