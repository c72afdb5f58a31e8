"""The stages behind a host step: one plan for every count, and feature maps that stay on the device."""

import numpy as np
import pytest

import anybatch
from helpers import ort_session, parse_model, random_array
from onnx_helpers import assert_same, rows_of

BOXES = 60


@pytest.fixture(autouse=True)
def count_on_host(monkeypatch):
    monkeypatch.setenv("ANYBATCH_COUNTING", "host")


def two_stages(pooling):
    """Pools the boxes whose scores pass, classifies them, and keeps the rows that pass a second test."""
    return parse_model(
        f"""m (float[1, 3, height, width] x, float[1, {BOXES}, 4] boxes, float[1, {BOXES}] scores)
            => (float[kept, 64] y, float[count, 16, 3, 5] pooled) {{
          features = Conv<pads = [1, 1, 1, 1]>(x, filters)
          passes = Greater(scores, half)
          places = NonZero(passes)
          images = Gather(places, zero)
          numbers = Gather(places, one)
          all_boxes = Gather(boxes, zero)
          regions = Gather(all_boxes, numbers)
          pooled = RoiAlign<output_height = 3, output_width = 5, spatial_scale = 0.5, {pooling}>(
            features, regions, images)
          count = Shape(numbers)
          shape = Concat<axis = 0>(count, row)
          flat = Reshape<allowzero = 1>(pooled, shape)
          logits = MatMul(flat, classifier)
          signs = Gather<axis = 1>(regions, zero)
          is_kept = Greater(signs, half)
          y = Compress<axis = 0>(logits, is_kept)
        }}""",
        filters=random_array(16, 3, 3, 3, seed=1) / 5,
        classifier=random_array(240, 64, seed=2) / 15,
        half=np.float32(0.5),
        zero=np.int64(0),
        one=np.int64(1),
        row=np.int64([240]),
    )


def picture(count, size=(20, 24)):
    """Its boxes reach past every edge."""
    rng = np.random.default_rng(count)
    corners = np.sort(rng.uniform(-8, 56, (1, BOXES, 2, 2)), axis=2)
    return {
        "x": random_array(1, 3, *size, seed=count),
        "boxes": np.float32(corners.reshape(1, BOXES, 4)),
        "scores": np.float32(rng.permutation(BOXES) < count)[None],
    }


@pytest.mark.parametrize(
    "pooling",
    [
        "sampling_ratio = 2",
        'sampling_ratio = 3, coordinate_transformation_mode = "output_half_pixel"',
        'sampling_ratio = 2, mode = "max"',
        "sampling_ratio = 0",
    ],
)
def test_pooled_regions_match_onnx_runtime_and_keep_the_batch_rule(pooling, device):
    model = two_stages(pooling)
    engine, session = anybatch.build(model, device=device, batch_axis="new"), ort_session(model)
    samples = [picture(17), picture(0), picture(40, (31, 18)), picture(1), picture(55), picture(17, (20, 24))]
    samples[-1]["x"] = -samples[-1]["x"]
    listed = engine.run({name: [sample[name] for sample in samples] for name in samples[0]})
    for i, sample in enumerate(samples):
        got = [rows_of(listed, name)[i] for name in ("y", "pooled")]
        assert_same(got, session.run(None, sample), 1e-4, f"sample {i}")
        alone = engine.run({name: [x] for name, x in sample.items()})
        assert [x.tobytes() for x in got] == [alone[name].tobytes() for name in ("y", "pooled")]


def test_new_counts_and_new_picture_sizes_compile_nothing(device):
    engine = anybatch.build(two_stages("sampling_ratio = 2"), device=device, batch_axis="new")
    engine.run({name: [x] for name, x in picture(9).items()})
    compiled = engine.report["plans_compiled"]
    for count in range(10, BOXES, 7):
        engine.run({name: [x] for name, x in picture(count, (count, 70 - count)).items()})
    assert engine.report["plans_compiled"] == compiled == 2


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_of_rows_that_straddle_the_spans_of_a_gpu(reduction, device):
    model = parse_model(
        f"""m (float[1, 70, 333] x, int64[1, 45, 2] at, float[1, 45, 333] updates) => (float[1, 70, 333] y) {{
          y = ScatterND<reduction = "{reduction}">(x, at, updates)
        }}"""
    )
    rng = np.random.default_rng(0)
    x, updates, at = random_array(3, 70, 333), random_array(3, 45, 333, seed=1), np.zeros((3, 45, 2), np.int64)
    at[..., 1] = rng.integers(70, size=(3, 45))
    expected = x.copy()
    for sample, i in np.ndindex(3, 45):
        row = expected[sample, at[sample, i, 1]]
        row[:] = updates[sample, i] + (row if reduction == "add" else 0)
    got = anybatch.build(model, device=device).run({"x": x, "at": at, "updates": updates})["y"]
    np.testing.assert_array_equal(got, expected)


def test_thousands_of_boxes_whose_classes_are_moved_aside_are_suppressed_as_onnx_runtime_does():
    model = parse_model(
        """m (float[1, 6000, 4] boxes, float[1, 1, 6000] scores) => (int64[kept, 3] y) {
          y = NonMaxSuppression(boxes, scores, limit, overlap)
        }""",
        limit=np.int64([2**63 - 1]),
        overlap=np.float32([0.3]),
    )
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 400, (1, 6000, 2)) + 500 * rng.integers(5, size=(1, 6000, 1))
    boxes = np.concatenate([corners, corners + rng.uniform(5, 90, corners.shape)], 2, dtype=np.float32)
    inputs = {"boxes": boxes, "scores": np.float32(rng.permutation(6000))[None, None]}
    got = anybatch.build(model, device="cpu", batch_axis="none").run(inputs)["y"]
    np.testing.assert_array_equal(got, *ort_session(model).run(None, inputs))


@pytest.mark.parametrize("layer", ["Conv<pads = [1, 1]>(frames, filters)", "MatMul(rows, matrix)"])
def test_speech_of_any_duration_shares_a_plan_with_channels_first_or_last(layer, device):
    model = parse_model(
        f"""m (float[1, 96, 1] x, float[1, 1] duration) => (float[1, a, b] y) {{
          total = ReduceSum<keepdims = 0>(duration)
          times = Range(zero, total, one)
          phases = Mul(x, times)
          frames = Sin(phases)
          rows = Transpose<perm = [0, 2, 1]>(frames)
          y = {layer}
        }}""",
        filters=random_array(96, 96, 3, seed=1),
        matrix=random_array(96, 288, seed=2),
        zero=np.float32(0),
        one=np.float32(1),
    )
    engine, session, compiled = anybatch.build(model, device=device, batch_axis="none"), ort_session(model), set()
    for duration in (100, 101, 96, 150):
        inputs = {"x": random_array(1, 96, 1, seed=duration) / 50, "duration": np.float32([[duration]])}
        assert_same([engine.run(inputs)["y"]], session.run(None, inputs), 1e-4)
        compiled.add(engine.report["plans_compiled"])
    assert compiled == {2}
