"""The accuracy guard measures what is read from each output: winners, boxes, or a cosine without the offset."""

import json

import numpy as np
import pytest

import anybatch
from helpers import cosines, ort_per_sample, parse_model, random_array, relative_error, run_command

pytestmark = pytest.mark.filterwarnings("error")


def with_outlier(count, loudness, seed, positions=()):
    """The first feature, which the models ignore, leaves the others few of INT8's steps."""
    return np.moveaxis(random_array(count, *positions, 64, seed=seed) * np.float32([loudness] + [1] * 63), -1, 1).copy()


def weights(width):
    return random_array(width, 64, seed=1) * np.float32([0] + [1 / 8] * 63)


def dense(bias, ending="y = Identity(z)", output="float[1,n] y", **constants):
    text = f"g (float[1,64] x) => ({output}) {{ [layer] z = Gemm<transB=1>(x, w, b) {ending} }}"
    return parse_model(text, w=weights(len(bias)), b=np.float32(bias), **constants)


def spatial(bias, ending="y = Identity(z)", output="float[1,a,b,c] y", **constants):
    text = f"g (float[1,64,6,7] x) => ({output}) {{ [layer] z = Conv(x, w, b) {ending} }}"
    return parse_model(text, w=weights(len(bias))[..., None, None], b=np.float32(bias), **constants)


def samples(model, count, loudness, seed):
    return with_outlier(
        count, loudness, seed, [d.dim_value for d in model.graph.input[0].type.tensor_type.shape.dim[2:]]
    )


def int8(model, loudness, **options):
    return anybatch.build(model, precision="int8", calib=samples(model, 200, loudness, seed=2), **options)


def only(outputs):
    (tensor,) = outputs.values()
    return tensor


def compare(model, loudness, **options):
    """The output in INT8, ONNX Runtime's, and what the report says of it."""
    engine, x = int8(model, loudness, **options), samples(model, 500, loudness, seed=3)
    return only(engine.run(x)), only(ort_per_sample(model, x)), engine.report["calibration"]["similarity"][0]


OFFSET = np.full(20, -21)
SCORES = {
    "logits": (dense(OFFSET), 1),
    "sigmoid": (dense(OFFSET / 3, "y = Sigmoid(z)"), 1),
    "softmax": (dense(OFFSET, "s = Mul(z, t) y = Softmax(s)", t=np.float32(0.1)), 1),
    "named": (dense(np.full(64, -21), "logits = Identity(z)", "float[1,64] logits"), 1),
    "pixels": (spatial(OFFSET), 1),
    "pixels last": (spatial(OFFSET, "y = Transpose<perm=[0,2,3,1]>(z)"), 3),
    "anchors": (spatial(OFFSET / 10, "s = Sigmoid(z) y = Reshape(s, to)", "float[1,20,42] y", to=[1, 20, 42]), 1),
}


@pytest.mark.parametrize("kind", SCORES)
def test_scores_keep_their_winners(kind, device):
    model, axis = SCORES[kind]
    got, expected, found = compare(model, 14, device=device, min_similarity=0)
    assert cosines(got, expected).mean() > 0.995
    agreement = np.mean(got.argmax(axis) == expected.argmax(axis))
    assert agreement < 0.95
    assert (found["measure"], found["value"]) == ("winners", pytest.approx(agreement, abs=0.05))
    got, expected, found = compare(model, 14, device=device)
    assert np.mean(got.argmax(axis) == expected.argmax(axis)) > 0.97
    assert found["value"] >= found["required"] == pytest.approx(0.975)


def test_background_does_not_hide_the_winners_that_matter():
    model = spatial([4, 0], "y = Softmax<axis=1>(z)")
    got, expected, found = compare(model, 60, min_similarity=0)
    assert np.mean(got.argmax(1) == expected.argmax(1)) > 0.99
    assert np.mean(got.argmax(1)[expected.argmax(1) == 1]) < 0.9
    assert found["value"] < 0.98


def test_two_logits_near_a_tie_raise_nothing():
    """Two samples' logits are about 0, so their own cosine may be anything."""
    model = dense([0, 0], "logits = Identity(z)", "float[1,2] logits")
    x = random_array(200, 64)
    w = weights(2)
    x[:2] -= x[:2] @ np.linalg.pinv(w) @ w
    engine = anybatch.build(model, precision="int8", calib=x)
    assert cosines(engine.run(x)["logits"], x @ w.T).mean() < 0.99
    assert engine.report["calibration"]["raised_layers"] == []


def test_a_lone_sigmoid_wins_above_a_half():
    got, expected, found = compare(spatial([0], "s = Mul(z, t) y = Sigmoid(s)", t=np.float32(0.1)), 20)
    assert found["measure"] == "winners"
    assert np.mean((got > 0.5) == (expected > 0.5)) > 0.98


def mean_iou(a, b):
    both = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    return np.mean(both / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - both))


@pytest.mark.parametrize("form", ["centres", "corners", "columns"])
def test_boxes_keep_their_overlap(form, device):
    to_corners = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    ending, corners_of = {
        "centres": ("y = Identity(r)", lambda y: y @ to_corners),
        "corners": ("y = MatMul(r, m)", lambda y: y),
        "columns": ("y = Transpose<perm=[0,2,1]>(r)", lambda y: y.swapaxes(1, 2) @ to_corners),
    }[form]
    ending = f"s = Sigmoid(z) r = Reshape(s, to) {ending}"
    model = dense(np.tile([0, 0, -3, -3], 30), ending, "float[1,a,b] y", to=[1, 30, 4], m=to_corners)
    pins = {"layer_precision": {"y": "fp32"}} if form == "corners" else {}
    got, expected, found = compare(model, 4, device=device, min_similarity=0, **pins)
    iou = mean_iou(corners_of(got), corners_of(expected))
    assert iou < 0.85 < 0.995 < cosines(got, expected).mean()
    assert (found["measure"], found["value"]) == ("iou", pytest.approx(iou, abs=0.02))
    got, expected, _ = compare(model, 4, device=device, **pins)
    assert mean_iou(corners_of(got), corners_of(expected)) > 0.96


@pytest.mark.parametrize(
    "model",
    [
        dense(np.full(128, 1000)),
        dense(100 * np.arange(10)),
        dense([500]),
        dense(30 * random_array(100), "embedding = Identity(z)", "float[1,100] embedding"),
        spatial([120, 110, 100]),
    ],
    ids=["features", "offsets of their own", "a number", "named", "colours"],
)
def test_an_offset_does_not_flatter_the_cosine(model, device):
    def centred(got, expected):
        return cosines((got - expected.mean(0))[None], (expected - expected.mean(0))[None])[0]

    got, expected, found = compare(model, 70, device=device, min_similarity=0)
    assert centred(got, expected) < 0.99 < 0.999 < found["mean"]
    assert (found["measure"], found["value"]) == ("centred_cosine", pytest.approx(centred(got, expected), abs=0.015))
    assert centred(*compare(model, 70, device=device)[:2]) > 0.995


def neighbours_kept(got, expected):
    def nearest(x):
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
        return np.argsort(-x @ x.T, axis=1)[:, 1:11]

    return np.mean([len(set(a) & set(b)) / 10 for a, b in zip(nearest(got), nearest(expected), strict=True)])


def test_an_embedding_keeps_its_neighbours(device):
    model = dense(np.zeros(128))
    got, expected, found = compare(model, 14, device=device, min_similarity=0)
    assert neighbours_kept(got, expected) < 0.95 < 0.995 < found["value"]
    got, expected, found = compare(model, 14, device=device)
    assert neighbours_kept(got, expected) > 0.95
    assert found["required"] == pytest.approx(0.99875)
    assert not int8(model, 1, device=device).report["calibration"]["raised_layers"]


@pytest.mark.parametrize(("name", "raised"), [("features", ["layer"]), ("y", [])])
def test_the_mean_of_features_is_held_as_an_embedding_is(name, raised):
    model = spatial(np.zeros(32), f"{name} = Identity(z)", f"float[1,32,6,7] {name}")
    assert int8(model, 8).report["calibration"]["raised_layers"] == raised


HEADS = {
    "objectness": ("p = Sigmoid(z) y = Concat<axis=1>(offsets, p)", "float[1,5,16,16] y", [1]),
    "sigmoids": ("scores = Sigmoid(z)", "float[1,4,16,16] offsets, float[1,3,16,16] scores", [1, 0.9, 0.8]),
    "softmax": ("scores = Softmax<axis=1>(z)", "float[1,4,16,16] offsets, float[1,3,16,16] scores", [0.9, 0, 1]),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("size", "loudness", "raised"), [(10, 35, []), (0.2, 6, ["boxes"])], ids=["spared", "spoilt"])
def test_a_detector_is_judged_where_it_detects(head, size, loudness, raised, device):
    """One anchor in 50 holds an object, and its offsets are `size` times the background's. All err alike."""
    ending, outputs, gains = HEADS[head]
    model = parse_model(
        f"""g (float[1,64,16,16] x, float[1,1,16,16] objects) => ({outputs}) {{
            [boxes] offsets = Conv(x, w) [classes] z = Conv(objects, gains) {ending} }}""",
        w=weights(4)[..., None, None],
        gains=np.float32(gains)[:, None, None, None],
    )
    found = np.random.default_rng(0).random((40, 1, 16, 16)) < 0.02
    x = with_outlier(40, loudness, seed=2, positions=(16, 16))
    x[:, 1:] *= np.where(found, size, 1)
    inputs = {"x": x, "objects": np.float32(np.where(found, 4, -6))}
    expected = next(iter(ort_per_sample(model, inputs).values()))[:, :4]

    def build(**options):
        engine = anybatch.build(model, precision="int8", calib=inputs, calib_method="minmax", device=device, **options)
        got = engine.run(inputs)[engine.outputs[0].name][:, :4]
        errors = [relative_error(got * mask, expected * mask) for mask in (found, 1)]
        return engine.report["calibration"]["raised_layers"], *errors

    _, at_objects, everywhere = build(min_similarity=0)
    assert everywhere < 0.1 < at_objects if raised else at_objects < 0.1 < everywhere
    layers, at_objects, _ = build()
    assert layers == raised
    assert at_objects < 0.1


def test_what_only_looks_like_scores_is_held_to_the_centred_cosine_too():
    """Two columns lie far apart on most samples, so that the winner is safe though all the values are coarse."""
    engine = int8(dense([1000, 992, *range(8)]), 80, calib_method="minmax")
    assert engine.report["calibration"]["similarity"][0]["measure"] == "winners"
    assert engine.report["calibration"]["raised_layers"] == ["layer"]


def test_a_higher_min_similarity_is_stricter_and_nothing_is_raised_without_need():
    model = spatial(OFFSET)
    raised = [int8(model, 1, min_similarity=s).report["calibration"]["raised_layers"] for s in (0, 0.98, 0.9999)]
    assert raised == [[], [], ["layer"]]


def test_inspect_and_verify_name_the_measure(tmp_path):
    model = dense(OFFSET)
    engine, x = int8(model, 20, min_similarity=0), samples(model, 100, 20, seed=3)
    engine.save(tmp_path / "m.engine")
    np.save(tmp_path / "x.npy", x)
    assert "y: winners" in run_command("inspect", tmp_path / "m.engine").stdout
    assert "winners" in run_command("verify", tmp_path / "m.engine", tmp_path / "x.npy").stdout
    (found,) = json.loads(run_command("verify", tmp_path / "m.engine", tmp_path / "x.npy", "--json").stdout)["outputs"]
    agreement = np.mean(engine.run(x)["y"].argmax(1) == ort_per_sample(model, x)["y"].argmax(1))
    assert (found["measure"], found["value"]) == ("winners", pytest.approx(agreement))
