"""One plan for every size, and lists of unlike sizes that share its kernels."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import anybatch
from helpers import ort_session, parse_model, random_array, run_command
from onnx_helpers import assert_same, make_model, rows_of
from random_encoder import VOCABULARY, RandomEncoder
from random_graph import RandomGraph


def blocks(count):
    return [0, *(pytest.param(i, marks=pytest.mark.full) for i in range(1, count))]


def seeds(device, count, block=0):
    """Fewer on a GPU, where each model takes seconds to compile."""
    return range(block * count, (block + 1) * count)[: count if device == "cpu" else max(count // 25, 3)]


def plans(engine):
    return engine.report["plans_compiled"]


def text_of(texts, i, length=None):
    """As a batch of one, padded to `length` with other tokens under a mask of 0."""
    ids = texts["ids"][i]
    padding = np.arange((length or len(ids)) - len(ids)) % VOCABULARY
    return {"ids": np.concatenate([ids, padding])[None], "mask": np.concatenate([ids * 0 + 1, padding * 0])[None]}


def assert_bits_alone_listed_and_padded(engine, texts, note=""):
    listed = engine.run(texts)
    for i, ids in enumerate(texts["ids"]):
        length = len(ids)
        alone = engine.run(text_of(texts, i))
        for way, outputs, row in [
            ("listed", listed, i),
            ("padded by 1", engine.run(text_of(texts, i, length + 1)), 0),
            ("padded by 45", engine.run(text_of(texts, i, length + 45)), 0),
        ]:
            assert outputs["tokens"][row, :length].tobytes() == alone["tokens"].tobytes(), f"{note} {length} {way}"
            assert outputs["pooled"][row].tobytes() == alone["pooled"].tobytes(), f"{note} {length} {way}"
    return listed


@pytest.mark.parametrize("block", blocks(10))
def test_random_encoders_match_onnx_runtime_with_equal_bits_alone_listed_and_padded(block, device):
    for seed in seeds(device, 40, block):
        encoder = RandomEncoder(seed)
        lengths = [1, 2, 3, 3, *encoder.rng.integers(4, 150, 5), *[1030] * (seed % 8 == 0)]
        texts = encoder.texts(encoder.rng.permutation(lengths))
        model = encoder.model()
        listed = assert_bits_alone_listed_and_padded(anybatch.build(model, device=device), texts, f"seed {seed}")
        session = ort_session(model)
        for i, ids in enumerate(texts["ids"]):
            got = [listed["tokens"][i : i + 1, : len(ids)], listed["pooled"][i : i + 1]]
            assert_same(got, session.run(None, text_of(texts, i)), 1e-4, f"seed {seed}, length {len(ids)}")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_low_precision_has_equal_bits_alone_listed_and_padded(precision, device):
    for seed in seeds(device, 10):
        encoder = RandomEncoder(seed)
        calibration = {"calib": encoder.texts(range(20, 52)), "min_similarity": 0} if precision == "int8" else {}
        engine = anybatch.build(encoder.model(), device=device, precision=precision, **calibration)
        assert_bits_alone_listed_and_padded(engine, encoder.texts([9, 2, 70, 9, 33]), f"seed {seed}")


@pytest.mark.filterwarnings("ignore:.*quantization scale")
def test_each_packed_sample_keeps_its_own_quantization_scale(device):
    encoder = RandomEncoder(3, layers=["quantized"])
    texts = encoder.texts([5, 40, 2, 17, 5])
    listed = assert_bits_alone_listed_and_padded(anybatch.build(encoder.model(), device=device), texts)
    session = ort_session(encoder.model())
    for i in range(5):
        assert_same([listed["pooled"][i : i + 1]], session.run(["pooled"], text_of(texts, i)), 1e-4)


@pytest.mark.parametrize("block", blocks(10))
def test_random_graphs_at_any_height_and_width(block, device):
    """A graph's constants may suit only some sizes. Two engines meet the sizes in opposite orders."""
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    for seed in seeds(device, 100, block):
        graph = RandomGraph(seed)
        # ONNX Runtime lets a slope enlarge its input, which ONNX does not.
        if not graph.outputs or any(node.op_type == "PRelu" for node in graph.nodes):
            continue
        # The sine of a large number magnifies its rounding, until ONNX Runtime itself is out by more than this allows.
        if any(node.op_type == "Sin" and np.abs(graph.values[node.input[0]]).max() > 30 for node in graph.nodes):
            continue
        model = make_model(graph.nodes, graph.inputs, graph.constants, graph.outputs)
        for axis, name in ((2, "height"), (3, "width")):
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
        _, channels, height, width = graph.inputs["x"].shape
        session, pictures, expected = ort_session(model), [], []
        others = graph.rng.integers(2, 20, (3, 2))
        for size in [(height, width), (1, 1), (1, width), (height + 1, width), (height, 2 * width), *others]:
            picture = graph.floats(1, channels, *size)
            with contextlib.suppress(Exception):  # ONNX Runtime's errors have no common base.
                expected.append(session.run(None, {"x": picture}, quiet))
                pictures.append(picture)

        options = {"device": device, "batch_axis": "new", "shapes": {"x": pictures[0].shape}}
        engine = anybatch.build(model, **options)
        listed = engine.run(pictures)
        other = anybatch.build(model, **options | {"shapes": {"x": pictures[-1].shape}})
        for i in reversed(range(len(pictures))):
            note = f"seed {seed} at {pictures[i].shape}"
            got = [rows_of(listed, name)[i] for name in graph.outputs]
            assert_same(got, expected[i], 2e-4, note)
            alone = other.run(pictures[i][None])
            assert [x.tobytes() for x in got] == [alone[name].tobytes() for name in graph.outputs], note


def random_moves(rng):
    """A chain of slices, flips, pads, transposes and flattenings of [6, width], for NumPy and as nodes."""
    moves, nodes, constants, rank = [], [], {}, 2

    def add(op, move, *operands, **attributes):
        names = [f"c{len(constants) + i}" for i in range(len(operands))]
        constants.update(zip(names, map(np.int64, operands), strict=True))
        nodes.append(onnx.helper.make_node(op, [f"t{len(nodes)}", *names], [f"t{len(nodes) + 1}"], **attributes))
        moves.append(move)

    for kind in rng.integers(7, size=rng.integers(2, 6)):
        axis = int(rng.integers(rank))
        if kind < 3:
            start, step = rng.choice([0, 1, 3, -2, -5, -12]), rng.choice([1, 1, 1, 2, 3])
            end = rng.choice([2**63 - 1, 2**63 - 1, -1, -2, 20])
            part = (slice(None),) * axis + (slice(start, end, step),)
            add("Slice", lambda x, part=part: x[part], [start], [end], [axis], [step])
        elif kind == 3:
            add("Slice", partial(np.flip, axis=axis), [-1], [1 - 2**63], [axis], [-1])
        elif kind == 4:
            add("Pad", partial(np.pad, pad_width=[(1, 2)] * rank), [1] * rank + [2] * rank)
        elif kind == 5:
            add("Transpose", np.transpose)
        else:
            add("Reshape", np.ravel, [-1])
            rank = 1
    return moves, nodes, constants


@pytest.mark.parametrize("block", blocks(10))
def test_index_arithmetic_that_is_traced_at_one_width_holds_at_the_others(block, device):
    for seed in seeds(device, 400, block):
        rng = np.random.default_rng(seed)
        moves, nodes, constants = random_moves(rng)
        model = make_model(nodes, {"t0": np.zeros((6, 2), np.float32)}, constants, [f"t{len(nodes)}"])
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
        engine = anybatch.build(model, device=device, batch_axis="none")
        for width in rng.permutation([2, 3, 4, 5, 7, 9, 13, 14, 30]):
            expected = x = np.arange(1, 6 * width + 1, dtype=np.float32).reshape(6, width)
            for move in moves:
                expected = move(expected)
            assert np.array_equal(*engine.run(x).values(), expected), f"seed {seed}, width {width}"


def test_flips_small_tables_and_long_chains_of_quotients_share_a_plan(device):
    steps = "\n".join(
        f"part{i} = Slice(x{i}, zero, last, one, fifty) \n x{i + 1} = Concat<axis = 1>(x{i}, part{i})"
        for i in range(40)
    )
    model = parse_model(
        f"""m (float[batch, n] x) => (float[batch, m] y) {{
          n = Shape<start = 1>(x)
          positions = Slice(table, zero, n, one)
          first = Slice(positions, zero, one, one)
          flipped = Slice(x, minus, lowest, one, minus)
          x0 = Add(flipped, first)
          {steps}
          y = Identity(x40)
        }}""",
        table=np.arange(5, 69, dtype=np.float32)[None],
        **{name: np.int64([n]) for name, n in [("zero", 0), ("one", 1), ("minus", -1), ("fifty", 50)]},
        last=np.int64([2**63 - 1]),
        lowest=np.int64([1 - 2**63]),
    )
    engine, session = anybatch.build(model, device=device, shapes={"x": (1, 60)}), ort_session(model)
    for n in (60, 55, 63):
        x = random_array(1, n)
        assert_same([engine.run(x)["y"]], session.run(None, {"x": x}), 0)
    assert plans(engine) == 1


OF_ANY_LENGTH = {
    "a third": ('y = Resize<mode = "linear">(x, , scales)', {"scales": np.float32([1, 1, 1, 1 / 3])}),
    "six fifths": ("y = Resize(x, , scales)", {"scales": np.float32([1, 1, 1, 1.2])}),
    "frames": (
        "signals = Reshape(x, rows) y = STFT(signals, step, window)",
        {"rows": np.int64([10, -1, 1]), "step": np.int64(3), "window": random_array(8)},
    ),
    "warp": (
        'size = Shape(x) grid = AffineGrid(theta, size) y = GridSample<padding_mode = "reflection">(x, grid)',
        {"theta": random_array(1, 2, 3)},
    ),
    "deformed": ("y = DeformConv(x, w, x)", {"w": random_array(3, 2, 1, 1)}),
}


@pytest.mark.parametrize("name", OF_ANY_LENGTH)
def test_resampling_and_frames_share_a_plan(name, device):
    nodes, constants = OF_ANY_LENGTH[name]
    model = parse_model(f"m (float[1, 2, 5, n] x) => (float[a, b, c, d] y) {{ {nodes} }}", opset=20, **constants)
    engine, session = anybatch.build(model, device=device, batch_axis="none"), ort_session(model)
    for length in (30, 31, 35, 60, 74):
        x = random_array(1, 2, 5, length, seed=length)
        assert_same([engine.run(x)["y"]], session.run(None, {"x": x}), 1e-4)
    assert plans(engine) == 1


def test_200_new_lengths_compile_nothing(device):
    for seed in seeds(device, 12):
        encoder = RandomEncoder(seed)
        engine = anybatch.build(encoder.model(), device=device)
        engine.run(encoder.texts([300]))
        assert plans(engine) == 1
        engine.run(encoder.texts(range(5, 205)))
        assert plans(engine) == 1, f"seed {seed}"


def decoder_step():
    return parse_model(
        """step (float[batch, 1, 8] x, float[batch, past, 8] keys, float[batch, past, 8] values)
            => (float[batch, 1, 8] y, float[batch, total, 8] all_keys, float[batch, total, 8] all_values) {
          shape = Shape(keys)
          position = Gather(shape, one)
          where = Gather(table, position)
          placed = Add(x, where)
          key = MatMul(placed, to_key)
          value = MatMul(placed, to_value)
          all_keys = Concat<axis = 1>(keys, key)
          all_values = Concat<axis = 1>(values, value)
          across = Transpose<perm = [0, 2, 1]>(all_keys)
          scores = MatMul(placed, across)
          weights = Softmax(scores)
          y = MatMul(weights, all_values)
        }""",
        one=np.int64(1),
        table=random_array(300, 8, seed=1),
        to_key=random_array(8, 8, seed=2) / 8,
        to_value=random_array(8, 8, seed=3) / 8,
    )


@pytest.mark.parametrize("queries", [1, 5])
def test_few_queries_over_many_keys_in_fp16(queries, device):
    """A GPU splits the keys. Padding adds whole runs that are masked out, and so does the start of one cache."""
    model = parse_model(
        f"""m (float[batch, 3, {queries}, 24] q, float[batch, 3, n, 24] k, float[batch, 3, n, 24] v,
               float[batch, 1, 1, n] bias) => (float[batch, 3, {queries}, 24] y) {{
          across = Transpose<perm = [0, 1, 3, 2]>(k)
          scores = MatMul(q, across)
          masked = Add(scores, bias)
          weights = Softmax(masked)
          mixed = MatMul(weights, v)
          y = Add(mixed, q)
        }}"""
    )
    engine, session = anybatch.build(model, device=device, precision="fp16"), ort_session(model)
    lengths = [2, 127, 128, 129, 700, 3000]
    samples = [
        {"q": random_array(3, queries, 24, seed=n) / 3, "bias": random_array(1, 1, n, seed=n + 1)}
        | {"k": random_array(3, n, 24, seed=n + 2), "v": random_array(3, n, 24, seed=n + 3)}
        for n in lengths
    ]
    samples[-1]["bias"][..., :300] = -np.inf
    listed = engine.run({name: [sample[name] for sample in samples] for name in samples[0]})["y"]
    for row, sample in zip(listed, samples, strict=True):
        alone = {name: x[None] for name, x in sample.items()}
        assert_same([row[None]], session.run(None, alone), 5e-3)
        padded = {name: np.pad(alone[name], [(0, 0), (0, 0), (0, 200), (0, 0)], "wrap") for name in "kv"}
        padded["bias"] = np.pad(alone["bias"], [(0, 0)] * 3 + [(0, 200)], constant_values=-np.inf)
        assert row.tobytes() == engine.run(alone)["y"].tobytes() == engine.run(alone | padded)["y"].tobytes()
    assert plans(engine) == 1


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_pictures_of_unlike_sizes_through_every_kind_of_convolution(precision, device):
    model = parse_model(
        """m (float[batch, 3, height, width] x) => (float[batch, 16, rows, columns] y, float[batch, 32, 1, 1] mean) {
          stem = Conv<strides = [2, 2]>(x, first)
          down = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(stem, second)
          apart = Conv<auto_pad = "SAME_UPPER", strides = [2, 2], group = 32>(down, each)
          mean = GlobalAveragePool(apart)
          gate = Sigmoid(mean)
          gated = Mul(apart, gate)
          narrow = Conv(gated, third)
          pairs = Conv(narrow, fourth)
          y = Conv<pads = [1, 1, 1, 1], group = 2>(pairs, last)
        }""",
        first=random_array(16, 3, 2, 2, seed=1) / 4,
        second=random_array(32, 16, 3, 3, seed=2) / 12,
        each=random_array(32, 1, 3, 3, seed=3) / 3,
        third=random_array(8, 32, 1, 1, seed=4) / 3,
        fourth=random_array(16, 8, 1, 2, seed=5) / 4,
        last=random_array(16, 8, 3, 3, seed=6) / 8,
    )
    engine, session = anybatch.build(model, device=device, precision=precision), ort_session(model)
    sizes = [(40, 56), (41, 57), (40, 56), (66, 31), (23, 99), (131, 46)]
    pictures = [random_array(3, *size, seed=seed) for seed, size in enumerate(sizes)]
    listed = engine.run(pictures)
    for i, picture in enumerate(pictures):
        alone = list(engine.run(picture[None]).values())
        assert_same(alone, session.run(None, {"x": picture[None]}), 1e-2)
        assert [rows_of(listed, name)[i].tobytes() for name in ("y", "mean")] == [x.tobytes() for x in alone]
    assert plans(engine) == 1


def test_a_decoder_compiles_nothing_as_its_cache_grows(device):
    engine, session = anybatch.build(decoder_step(), device=device), ort_session(decoder_step())
    keys = values = np.zeros((1, 0, 8), np.float32)
    for step in range(100):
        inputs = {"x": random_array(1, 1, 8, seed=step), "keys": keys, "values": values}
        outputs = list(engine.run(inputs).values())
        assert_same(outputs, session.run(None, inputs))
        _, keys, values = outputs
    assert plans(engine) == 3  # For a cache of 0, of 1, and of more.


def test_a_build_compiles_a_model_whose_mask_spans_its_cache_and_its_tokens(device):
    model = parse_model(
        """step (float[batch, n] x, float[batch, past] cache, float[batch, total] mask) => (float[batch, total] y) {
          both = Concat<axis = 1>(cache, x)
          y = Mul(both, mask)
        }"""
    )
    engine = anybatch.build(model, device=device)
    assert plans(engine) == 1
    x, cache, mask = random_array(1, 3), random_array(1, 40), random_array(1, 43)
    assert np.array_equal(engine.run({"x": x, "cache": cache, "mask": mask})["y"], np.hstack([cache, x]) * mask)
    assert plans(engine) == 1


def test_steps_whose_caches_differ_have_the_bits_that_they_have_alone(device):
    engine = anybatch.build(decoder_step(), device=device)
    lengths = [7, 0, 130, 1, 7, 64]
    steps = {
        name: [random_array(1 if name == "x" else n, 8, seed=10 * i + j) for i, n in enumerate(lengths)]
        for j, name in enumerate(["x", "keys", "values"])
    }
    listed = engine.run(steps)
    for i, length in enumerate(lengths):
        alone = engine.run({name: samples[i][None] for name, samples in steps.items()})
        assert listed["y"][i].tobytes() == alone["y"].tobytes()
        assert listed["all_keys"][i, : length + 1].tobytes() == alone["all_keys"].tobytes()


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_u_net_compiles_once_for_all_pictures(mode, device):
    model = parse_model(
        f"""unet (float[batch, 3, height, width] x) => (float[batch, 2, rows, columns] y) {{
          skip = Conv<pads = [1, 1, 1, 1]>(x, first)
          pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(skip)
          deep = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(pooled, second)
          normal = InstanceNormalization(deep, scale, scale)
          doubled = Resize<mode = "{mode}">(normal, , twice)
          size = Shape(skip)
          restored = Resize<mode = "{mode}">(doubled, , , size)
          joined = Concat<axis = 1>(skip, restored)
          y = Conv<pads = [1, 1, 1, 1]>(joined, last)
        }}""",
        first=random_array(16, 3, 3, 3, seed=1) / 5,
        second=random_array(16, 16, 3, 3, seed=2) / 12,
        last=random_array(2, 32, 3, 3, seed=3) / 17,
        scale=random_array(16, seed=4),
        twice=np.float32([1, 1, 2, 2]),
    )
    engine, session = anybatch.build(model, device=device), ort_session(model)
    for seed, size in enumerate([(40, 56), (41, 56), (64, 31), (23, 97), (50, 50), (130, 42), (33, 33)]):
        x = random_array(1, 3, *size, seed=seed)
        assert_same([engine.run(x)["y"]], session.run(None, {"x": x}), 1e-4)
    assert plans(engine) == 1


def test_inspect_names_the_node_that_needs_a_number(tmp_path):
    model = parse_model(
        """m (float[batch, 2, height, width] x) => (float[batch, 2, height, wider] y) {
          ["stretch"] y = Resize<mode = "linear">(x, , scales)
        }""",
        scales=np.float32([1, 1, 2, 1.3]),
    )
    onnx.save(model, tmp_path / "m.onnx")
    report = json.loads(run_command("inspect", tmp_path / "m.onnx", "--device", "cpu", "--json").stdout)
    assert "one plan serves every 'height'" in report["sizes"]
    assert "each 'width' has its own plan, since node 'stretch'" in report["sizes"]

    engine, session = anybatch.build(model, device="cpu", shapes={"x": (1, 2, 7, 10)}), ort_session(model)
    for size in [(5, 10), (9, 10), (5, 13)]:
        x = random_array(1, 2, *size)
        assert_same([engine.run(x)["y"]], session.run(None, {"x": x}))
    assert plans(engine) == 2


def test_a_bad_index_in_a_list_names_its_sample(device):
    encoder = RandomEncoder(0)
    texts = encoder.texts([4, 9, 30, 9, 6])
    texts["ids"][3][5] = VOCABULARY
    with pytest.raises(anybatch.Error, match="out of range in sample 3"):
        anybatch.build(encoder.model(), device=device).run(texts)


def test_one_sample_of_a_list_overflows_fp16_and_the_others_keep_their_bits(device):
    model = parse_model(
        "m (float[batch, n, 8] x) => (float[batch, n, 8] y) { h = MatMul(x, w) \n r = Relu(h) \n y = MatMul(r, w) }",
        w=random_array(8, 8),
    )
    engine = anybatch.build(model, device=device, precision="fp16")
    samples = [random_array(n, 8, seed=n) for n in (3, 12, 7)]
    alone = [engine.run(x[None])["y"] for x in samples]
    samples[1] *= 1e5
    with pytest.warns(UserWarning, match="overflowed FP16"):
        listed = engine.run(samples)["y"]
    assert [listed[0, :3].tobytes(), listed[2, :7].tobytes()] == [alone[0].tobytes(), alone[2].tobytes()]
    assert_same([listed[1:2]], ort_session(model).run(None, {"x": samples[1][None]}))


def test_max_memory_splits_a_list_and_changes_no_bit(device):
    encoder = RandomEncoder(1, layers=["add_attention", "add_feed_forward"])
    texts = encoder.texts(encoder.rng.integers(2, 200, 150))
    free = anybatch.build(encoder.model(), device=device, shapes={"ids": (1, 200), "mask": (1, 200)})
    least = free.report["weight_bytes"] + free.report["bytes_per_sample"]
    tight = anybatch.build(encoder.model(), device=device, max_memory=least * 5 // 4)
    assert tight.run(texts)["pooled"].tobytes() == free.run(texts)["pooled"].tobytes()


def test_threads_that_bring_new_lengths_share_one_plan(device):
    encoder = RandomEncoder(2, layers=["add_attention", "add_convolution"])
    lists = [encoder.texts(encoder.rng.integers(5, 90, 6)) for _ in range(24)]
    engine, alone = (anybatch.build(encoder.model(), device=device) for _ in range(2))
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(engine.run, lists))
    assert [r["pooled"].tobytes() for r in results] == [alone.run(texts)["pooled"].tobytes() for texts in lists]
    assert plans(engine) == 1
