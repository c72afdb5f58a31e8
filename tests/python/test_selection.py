"""TopK, scatters, CumSum and NMS of long lists. A GPU gives a list as many blocks as the batch leaves room for, so each
case runs alone and in batches at which it has several blocks, and one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import anybatch
from helpers import ort_session
from onnx_helpers import assert_same, make_model, one_node, rows_of


def long(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def check(model, samples, expected, device, tolerance=0):
    """`samples` is a list of inputs, and `expected` gives the outputs for one."""
    engine, names = anybatch.build(model, device=device, batch_axis="new"), [each.name for each in model.graph.output]

    def rows(picks):
        outputs = engine.run({name: np.stack([samples[i][name] for i in picks]) for name in samples[0]})
        return list(zip(*(rows_of(outputs, name) for name in names), strict=True))

    alone = [rows([i])[0] for i in range(len(samples))]
    for i, sample in enumerate(samples):
        assert_same(alone[i], expected(sample), tolerance, f"sample {i}")
    fitting = 2**26 // sum(x.nbytes for x in samples[0].values())
    for batch in {min(batch, max(fitting, 2)) for batch in ((3, 14, 40, 180) if device == "cuda" else (3,))}:
        picks = np.arange(batch) % len(samples)
        for i, row in zip(picks, rows(picks), strict=True):
            assert [x.tobytes() for x in row] == [x.tobytes() for x in alone[i]], f"sample {i} at batch {batch}"


def by_onnx_runtime(model):
    session = ort_session(model)
    return lambda sample: session.run(None, sample)


def lists_to_rank(shape, dtype):
    """Distinct numbers, few distinct ones, ascending ones, and one number but for a few at the ends of the type."""
    rng = np.random.default_rng(shape[-1])
    is_float = np.dtype(dtype).kind == "f"
    limits = (np.finfo if is_float else np.iinfo)(dtype)
    spread = rng.standard_normal(shape) if is_float else rng.integers(limits.min, limits.max, shape, dtype)
    ends = np.array([limits.min, limits.max, *([np.inf, -np.inf, np.nan, -0.0] if is_float else [])], dtype)
    flat = np.where(rng.random(shape) < 0.01, rng.choice(ends, shape), np.zeros(shape, dtype))
    return [x.astype(dtype) for x in (spread, rng.integers(0, 5, shape), np.sort(spread), flat)]


def by_numpy(k, largest):
    def best(sample):
        x = sample["in0"]
        last = x.shape[-1] - 1
        # NumPy puts NaN last and keeps ties in order. Reversing twice keeps them so from the largest down.
        order = last - np.argsort(x[..., ::-1], kind="stable")[..., ::-1] if largest else np.argsort(x, kind="stable")
        return np.take_along_axis(x, order[..., :k], -1), order[..., :k]

    return best


@pytest.mark.parametrize(
    ("rows", "width", "k", "dtype", "largest"),
    [
        (50, 8, 2, "float32", 1),
        (3, 1000, 5, "float16", 1),
        (2, 4096, 4096, "float32", 0),
        (1, 70_001, 1, "uint8", 0),
        (1, 70_001, 2048, "float32", 1),
        (3, 40_000, 300, "int64", 1),
        (1, 70_001, 2049, "float32", 1),
        (2, 30_000, 5000, "float64", 0),
        (1, 20_481, 20_481, "int32", 1),
        long(1, 3_000_000, 1000, "float32", 1),
        long(1, 1_000_003, 700_000, "float32", 0),
        long(1, 150_001, 150_001, "float32", 1),
    ],
)
def test_top_k(rows, width, k, dtype, largest, device):
    lists = lists_to_rank((rows, width), dtype)
    model, _ = one_node("TopK", lists[0], np.int64([k]), outputs=2, largest=largest)
    check(model, [{"in0": x} for x in lists], by_numpy(k, largest), device)


@pytest.mark.parametrize("k", [10, 3000])
def test_top_k_of_unlike_lengths_in_one_batch(k, device):
    lists = [lists_to_rank((width,), "float32")[i % 4] for i, width in enumerate([90_000, 3000, 41_000, 90_000, 7001])]
    model, _ = one_node("TopK", lists[0], np.int64([k]), outputs=2)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "width"
    outputs = anybatch.build(model, device=device, batch_axis="new", shapes="in0:5000").run(lists)
    for i, x in enumerate(lists):
        assert_same([outputs["out0"][i], outputs["out1"][i]], by_numpy(k, 1)({"in0": x}), 0)


@pytest.mark.parametrize(
    ("rows", "width", "count", "reduction", "dtype"),
    [
        (3000, 8, 40, "add", "float32"),
        (5, 1, 100, "none", "int64"),
        (50_000, 1, 30_000, "none", "float32"),
        (700, 1, 30_000, "add", "float32"),
        (900, 24, 5000, "add", "float32"),
        (900, 6, 5000, "max", "int32"),
        (2000, 48, 600, "none", "uint8"),
        long(100_000, 1, 2_000_000, "add", "float32"),
    ],
)
def test_scatter_applies_updates_in_their_order(rows, width, count, reduction, dtype, device):
    rng = np.random.default_rng(count)

    def sample(indices):
        data, updates = (rng.uniform(0, 200, (n, width)).astype(dtype) for n in (rows, count))
        return {"in0": data, "in1": indices[:, None], "in2": updates}

    def in_order(sample):
        result, indices = sample["in0"].copy(), sample["in1"][:, 0] % rows
        if reduction == "none":
            places, from_the_end = np.unique(indices[::-1], return_index=True)
            result[places] = sample["in2"][::-1][from_the_end]
        else:
            {"add": np.add, "max": np.maximum}[reduction].at(result, indices, sample["in2"])
        return [result]

    patterns = rng.integers(-rows, rows, count), rng.zipf(1.5, count) % rows, np.arange(count)[::-1] % rows
    samples = [sample(indices) for indices in patterns]
    model, _ = one_node("ScatterND", *samples[0].values(), varying=(0, 1, 2), reduction=reduction)
    check(model, samples, in_order, device)


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (9, 65, "float32"),
        (2, 70_001, "float32"),
        (3, 9004, "float32"),
        (1, 50_000, "int64"),
        long(1, 3_000_000, "int32"),
    ],
)
def test_cumulative_sum(rows, width, dtype, device):
    samples = [{"in0": np.random.default_rng(i).uniform(-50, 100, (rows, width)).astype(dtype)} for i in range(3)]
    model, _ = one_node("CumSum", samples[0]["in0"], np.int64(1))
    check(model, samples, lambda sample: [sample["in0"].cumsum(1, np.float64).astype(dtype)], device, 2e-5)


def scenes(count, classes):
    """Small boxes, crowded ones with tied scores, a chain in which each box overlaps the next, and low scores."""
    rng = np.random.default_rng(count)

    def boxes(side):
        corners = rng.uniform(0, 1000, (count, 2))
        return np.hstack([corners, corners + rng.uniform(side, 2 * side, (count, 2))])

    scores = rng.random((3, classes, count))
    chain = np.arange(count)[:, None] * [1, 0, 1, 0] + [0, 0, 4, 4], np.tile(np.linspace(1, 0, count), (classes, 1))
    pairs = (boxes(20), scores[0]), (boxes(300), scores[1].round(2)), chain, (boxes(100), scores[2] * 0.101)
    return [{"in0": np.float32(corners)[None], "in1": np.float32(each)[None]} for corners, each in pairs]


@pytest.mark.parametrize(
    ("count", "classes", "limit"),
    [(100, 1, 100), (250, 2, 250), (5000, 1, 2500), (3000, 3, 100), (300, 90, 20), long(100_000, 1, 1000)],
)
def test_nms(count, classes, limit, device, monkeypatch):
    monkeypatch.setenv("ANYBATCH_COUNTING", "device")
    samples = scenes(count, classes)
    settings = np.int64([limit]), np.float32([0.45]), np.float32([0.1])
    model, _ = one_node("NonMaxSuppression", *samples[0].values(), *settings, varying=(0, 1))
    check(model, samples, by_onnx_runtime(model), device)


@pytest.mark.parametrize(("count", "classes", "limit"), [(2000, 5, 700), (1500, 40, 100), long(30_000, 10, 300)])
def test_nms_of_all_classes_is_the_best_of_each_ones_survivors(count, classes, limit, device):
    samples = scenes(count, classes)
    settings = np.int64([limit]), np.float32([0.45]), np.float32([0.1])
    each_class = by_onnx_runtime(one_node("NonMaxSuppression", *samples[0].values(), *settings, varying=(0, 1))[0])

    def best_survivors(sample):
        boxes, scores = sample["in0"], sample["in1"]
        _, labels, places = each_class({"in0": boxes, "in1": scores.transpose(0, 2, 1).copy()})[0].T
        best = np.lexsort((labels, places, -scores[0, places, labels]))[:limit]
        rows = np.hstack([boxes[0, places], scores[0, places, labels, None]])[best]
        unused = limit - len(best)
        numbers = (np.int32(np.pad(x[best], (0, unused), constant_values=-1))[None] for x in (labels, places))
        return [np.pad(rows, ((0, unused), (0, 0)))[None], *numbers]

    samples = [{"in0": each["in0"], "in1": each["in1"].transpose(0, 2, 1).copy()} for each in samples]
    rule = {"keep_topk": limit, "iou_threshold": 0.45, "score_threshold": 0.1, "domain": "mmdeploy"}
    model, _ = one_node("TRTBatchedNMS", *samples[0].values(), varying=(0, 1), outputs=3, **rule)
    check(model, samples, best_survivors, device)


def test_independent_top_ks_of_one_model(device):
    """From its second run on, a GPU runs a model's branches side by side."""
    inputs = {f"in{i}": x for i, x in enumerate(lists_to_rank((1, 200_000), "float32"))}
    counts = {f"k{i}": np.int64([k]) for i, k in enumerate([1000, 50, 3000, 1])}
    nodes = [helper.make_node("TopK", [f"in{i}", f"k{i}"], [f"best{i}", f"places{i}"]) for i in range(4)]
    model = make_model(nodes, inputs, counts, [name for node in nodes for name in node.output])
    engine = anybatch.build(model, device=device, batch_axis="none")
    expected = [y for x, [k] in zip(inputs.values(), counts.values(), strict=True) for y in by_numpy(k, 1)({"in0": x})]
    for _ in range(10):
        assert_same(list(engine.run(inputs).values()), expected, 0)


@pytest.mark.parametrize("card", [None, "rtx-5090"])
def test_sorts_that_each_want_the_whole_gpu_run_side_by_side(card, gpu, monkeypatch):
    """The imitated card has more SMs than any that can imitate it, so some of a sort's blocks must wait."""
    if card:
        monkeypatch.setenv("ANYBATCH_CUDA_CARD", card)
    lists = lists_to_rank((1, 800_000), "float32")
    model, _ = one_node("TopK", lists[0], np.int64([800_000]), outputs=2)
    try:
        engine = anybatch.build(model, device="cuda", batch_axis="none")
    except anybatch.Error as error:
        if "imitate" not in error.message:
            raise
        pytest.skip(error.message)
    expected = [by_numpy(800_000, 1)({"in0": x})[1] for x in lists]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: np.array_equal(engine.run(lists[i % 4])["out1"], expected[i % 4]), range(60)))
