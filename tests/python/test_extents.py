"""Sizes that depend on the data and stay on the device. The CPU is made to count as a GPU does."""

import numpy as np
import onnxruntime.capi.onnxruntime_pybind11_state as ort_errors
import pytest

import anybatch
from helpers import ort_session, parse_model, random_array
from onnx_helpers import assert_same, rows_of
from random_selection import RandomSelection


@pytest.fixture(autouse=True)
def count_on_device(monkeypatch):
    monkeypatch.setenv("ANYBATCH_COUNTING", "device")


def host_nodes(engine):
    return [node for layer in engine.report["layers"] if layer["kernel"] == "host" for node in layer["nodes"]]


def assert_matches(engine, model, samples, tolerance=1e-5, note=""):
    """Each row of one batch is ONNX Runtime's, and has the bits of its sample alone."""
    names, session = [output.name for output in model.graph.output], ort_session(model)
    together = engine.run({name: np.stack([sample[name] for sample in samples]) for name in samples[0]})
    for i, sample in enumerate(samples):
        got = [rows_of(together, name)[i] for name in names]
        assert_same(got, session.run(None, sample), tolerance, f"sample {i} {note}")
        alone = engine.run({name: x[None] for name, x in sample.items()})
        assert [x.tobytes() for x in got] == [alone[name].tobytes() for name in names], note


def is_accepted(session, sample):
    try:
        session.run(None, sample)
    except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException):
        return False
    return True


def check_selection(seed, device):
    """Whether all of it ran on the device."""
    graph = RandomSelection(seed)
    samples = [{"x": graph.sample(seed + i, shift)} for i, shift in enumerate([0, -9, 0.5, -1, 3])]
    session = ort_session(graph.model)
    samples = [sample for sample in samples if is_accepted(session, sample)]
    if not samples:
        return False
    engine = anybatch.build(graph.model, device=device, batch_axis="new", tune_batch=[1])
    assert_matches(engine, graph.model, samples, 1e-4, f"of seed {seed}: {graph}")
    return not host_nodes(engine) and engine.report["plans_compiled"] == 1


@pytest.mark.parametrize("block", [0, *(pytest.param(i, marks=pytest.mark.full) for i in range(1, 10))])
def test_random_selections_match_onnx_runtime(device, block):
    stayed = [
        check_selection(seed, device) for seed in range(block * 200, block * 200 + (200 if device == "cpu" else 6))
    ]
    assert np.mean(stayed) > (0.9 if device == "cpu" else 0.5)


def test_random_selections_of_a_free_number_of_rows(device):
    for seed in range(5000, 5040 if device == "cpu" else 5002):
        graph = RandomSelection(seed)
        graph.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
        session, engine = ort_session(graph.model), build(graph.model, device)
        samples = [random_array(rows, 4, seed=rows) for rows in (9, 14, 5, 13)]
        samples = [x for x in samples if is_accepted(session, {"x": x})]
        listed = engine.run({"x": samples}) if samples else {}
        for i, x in enumerate(samples):
            got = [rows_of(listed, name)[i] for name in graph.outputs]
            assert_same(got, session.run(None, {"x": x}), 1e-4, f"sample {i} of seed {seed}: {graph}")


def build(model, device, **options):
    return anybatch.build(model, device=device, batch_axis="new", tune_batch=[1], **options)


def assert_stayed_on_device(engine):
    """No node is left to the host, and no sample has needed the plan that does."""
    assert (host_nodes(engine), engine.report["plans_compiled"]) == ([], 1)


def scattered_boxes(seed, count, passing):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 400, (count, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(5, 90, corners.shape)], 1, dtype=np.float32)
    return {"boxes": boxes, "scores": np.float32(rng.permutation(count) - count + passing + 0.5)}


def suppression(count, rest, **weights):
    """As torchvision writes it. `kept` are the survivors' places among `chosen`."""
    return parse_model(
        f"""m (float[{count}, 4] boxes, float[{count}] scores) => (float[kept, 4] y) {{
          passes = Greater(scores, nought)
          found = NonZero(passes)
          at = Transpose(found)
          chosen = GatherND(boxes, at)
          ranks = GatherND(scores, at)
          size = Size(chosen)
          is_empty = Equal(size, zero)
          kept = If(is_empty) <then_branch = a () => (int64[0] none) {{ none = Identity(nothing) }},
            else_branch = b () => (int64[n] best) {{
              image = Unsqueeze(chosen, first)
              one_class = Unsqueeze(ranks, first_two)
              triples = NonMaxSuppression(image, one_class, unlimited, overlap)
              best = Gather<axis = 1>(triples, two)
          }}>
          {rest}
        }}""",
        nought=np.float32(0),
        zero=np.int64(0),
        two=np.int64(2),
        nothing=np.int64([]),
        first=[0],
        first_two=[0, 1],
        unlimited=[2**63 - 1],
        overlap=np.float32([0.5]),
        **weights,
    )


def test_nms_stops_at_the_rows_that_are_kept_and_is_padded_as_yolo_does(device):
    model = suppression(
        20000,
        """few = Slice(kept, first, most)
           rows = Gather(chosen, few)
           count = Shape(few)
           missing = Sub(most, count)
           pads = Concat<axis = 0>(first, first, missing, first)
           y = Pad(rows, pads)""",
        most=[700],
    )
    engine = build(model, device)
    assert_matches(engine, model, [scattered_boxes(i, 20000, n) for i, n in enumerate([300, 0, 20000, 1, 1500])], 0)
    assert_stayed_on_device(engine)


def test_a_sample_with_more_survivors_than_a_stage_has_room_for_goes_through_the_host(device):
    model = suppression(9000, "y = Gather(chosen, kept)")
    engine, samples = build(model, device), [scattered_boxes(i, 9000, n) for i, n in enumerate([900, 0, 9000])]
    assert_matches(engine, model, samples[:2], 0)
    assert_stayed_on_device(engine)
    samples[2]["boxes"][:, 2:] = samples[2]["boxes"][:, :2] + 1
    assert_matches(engine, model, samples, 0)


@pytest.mark.parametrize(("largest", "kind"), [(1, "float"), (0, "float"), (1, "int64")])
def test_the_best_of_a_long_selection(largest, kind, device):
    model = parse_model(
        f"""m (float[270000] x, {kind}[270000] keys) => ({kind}[k] best, int64[k] places) {{
          passes = Greater(x, nought)
          chosen = Compress(keys, passes)
          count = Shape(chosen)
          k = Min(count, most)
          best, places = TopK<largest = {largest}>(chosen, k)
        }}""",
        nought=np.float32(0),
        most=[1100],
    )
    keys = np.round(random_array(4, 270000) * 300).astype("float32" if kind == "float" else kind)  # With ties.
    samples = [{"x": random_array(270000, seed=i) - shift, "keys": keys[i]} for i, shift in enumerate([0, 3.5, 9, -9])]
    engine = build(model, device)
    assert_matches(engine, model, samples, 0)
    assert_stayed_on_device(engine)
    samples[1]["keys"][:] = np.iinfo(kind).min if kind == "int64" else -np.inf if largest else np.inf
    assert_matches(engine, model, samples[:2], 0)


def selections(rest, outputs="float[n, 8] y", **weights):
    """`a` and `b` are the rows of x whose first, and whose second, number is positive."""
    return parse_model(
        f"""m (float[6, 8] x) => ({outputs}) {{
          passes = Greater(x, nought)
          of_a = Gather<axis = 1>(passes, zero)
          of_b = Gather<axis = 1>(passes, one)
          a = Compress<axis = 0>(x, of_a)
          b = Compress<axis = 0>(x, of_b)
          {rest}
        }}""",
        nought=np.float32(0),
        zero=np.int64(0),
        one=np.int64(1),
        **weights,
    )


def with_counts(a, b):
    x = random_array(6, 8, seed=7 * a + b)
    x[:, 0], x[:, 1] = a - 0.5 - np.arange(6), b - 0.5 - np.arange(6)[::-1]
    return {"x": x}


def test_counts_that_only_a_run_can_compare_are_equal_or_broadcast_or_refused(device):
    model = selections("[sum] y = Add(a, b)")
    engine = build(model, device)
    assert_matches(engine, model, [with_counts(3, 3), with_counts(0, 0), with_counts(6, 6)])
    assert_stayed_on_device(engine)
    assert_matches(engine, model, [with_counts(3, 3), with_counts(4, 1), with_counts(2, 2)])
    with pytest.raises(anybatch.Error, match=r"sample 1.*'sum'.*must broadcast"):
        engine.run(np.stack([with_counts(3, 3)["x"], with_counts(4, 2)["x"]]))


def test_an_index_past_the_count_is_refused_though_it_is_within_the_bound(device):
    model = selections("[third] y = Gather(a, at)", at=[2, -3])
    engine = build(model, device)
    assert_matches(engine, model, [with_counts(3, 0), with_counts(5, 0)])
    with pytest.raises(anybatch.Error, match=r"(?s)(?=.*sample 1)(?=.*third)"):
        engine.run(np.stack([with_counts(n, 0)["x"] for n in (4, 2, 6)]))


def test_an_index_in_a_branch_that_is_not_taken_fails_nothing(device):
    model = parse_model(
        """m (float[6, 8] x, int64 i) => (float[8] y) {
          fits = Less(i, six)
          y = If(fits) <then_branch = a () => (float[8] row) { row = Gather(x, i) },
                        else_branch = b () => (float[8] top) { top = ReduceMax<axes = [0], keepdims = 0>(x) }>
        }""",
        six=np.int64(6),
    )
    samples = [{"x": random_array(6, 8, seed=i), "i": np.array(i)} for i in (2, 9, 5, 6)]
    assert_matches(build(model, device), model, samples)


def test_dead_rows_neither_overflow_nor_leak_nor_index(device):
    model = selections(
        """hidden = MatMul(a, weights)
           total = ReduceSum(hidden)
           places = Cast<to = 7>(a)
           looked_up = Gather(table, places)
           y = Add(looked_up, total)""",
        weights=random_array(8, 8),
        table=random_array(9),
    )
    samples = [with_counts(n, 0) for n in (2, 0, 5)]
    for sample, junk in zip(samples, [1e9, np.nan, np.inf], strict=True):
        sample["x"][sample["x"][:, 0] < 0, 1:] = junk
    engine = build(model, device, precision="fp16")
    assert_matches(engine, model, samples, 5e-3)
    assert_stayed_on_device(engine)


def test_the_host_takes_over_at_a_node_with_no_rule_and_the_report_names_it(device):
    model = selections("rounded = Round(a) [distinct] y = Unique(rounded)", "float[n] y, float[m, 8] b")
    engine = build(model, device)
    assert host_nodes(engine) == ["distinct"]
    assert_matches(engine, model, [with_counts(3, 1), with_counts(1, 0), with_counts(6, 4)])


def test_a_loop_that_stops_when_its_data_says_so(device):
    model = parse_model(
        """m (float[4] x) => (float[4] y, float[trips, 4] steps) {
          y, steps = Loop(most, yes, x) <body = b (int64 i, bool going, float[4] v) =>
                                                  (bool again, float[4] half, float[4] step) {
            half = Mul(v, factor)
            step = Identity(v)
            top = ReduceMax<keepdims = 0>(half)
            again = Greater(top, factor)
          }>
        }""",
        most=np.int64(9),
        yes=True,
        factor=np.float32(0.5),
    )
    engine = build(model, device)
    assert_matches(engine, model, [{"x": np.abs(random_array(4, seed=i)) * 8**i} for i in range(5)])
    assert_stayed_on_device(engine)


def pyramid(size):
    """Each box is pooled from one of three levels, as torchvision's MultiScaleRoIAlign is exported."""
    levels = "".join(
        f"""map{i} = AveragePool<kernel_shape = [{2**i}, {2**i}], strides = [{2**i}, {2**i}]>(features)
            is{i} = Equal(levels, level{i})
            found{i} = NonZero(is{i})
            at{i} = Squeeze(found{i}, first)
            boxes{i} = Gather(chosen, at{i})
            images{i} = Mul(at{i}, level0)
            own{i} = RoiAlign<output_height = 3, output_width = 2, sampling_ratio = 2, spatial_scale = {0.5**i}>(
              map{i}, boxes{i}, images{i})
            again{i} = NonZero(is{i})
            column{i} = Reshape(again{i}, column)
            shape{i} = Shape(own{i})
            to{i} = Expand(column{i}, shape{i})
            pooled{i + 1} = ScatterElements(pooled{i}, to{i}, own{i})
        """
        for i in range(3)
    )
    return parse_model(
        f"""m (float[1, 3, {size}] x, float[50, 4] boxes, float[50] scores) => (float[n, 16] y) {{
          features = Conv<pads = [1, 1, 1, 1]>(x, filters)
          passes = Greater(scores, nought)
          chosen = Compress<axis = 0>(boxes, passes)
          ranks = Compress(scores, passes)
          whole = Cast<to = 7>(ranks)
          levels = Mod(whole, four)
          count = Shape(levels)
          shape = Concat<axis = 0>(count, region)
          pooled0 = ConstantOfShape(shape)
          {levels}
          flat = Flatten(pooled3)
          y = Gemm(flat, classifier)
        }}""",
        filters=random_array(8, 3, 3, 3, seed=1) / 5,
        classifier=random_array(48, 16, seed=2) / 7,
        nought=np.float32(0),
        four=np.int64(4),
        first=[0],
        column=[-1, 1, 1, 1],
        region=[8, 3, 2],
        **{f"level{i}": np.int64(i) for i in range(3)},
    )


def regions(passing, size=(24, 32)):
    sample = scattered_boxes(passing, 50, passing)
    return sample | {"boxes": sample["boxes"] / 10 - 5, "x": random_array(1, 3, *size, seed=passing)}


def test_a_feature_pyramid_is_pooled_once_at_any_size_of_picture(device):
    model = pyramid("height, width")
    engine = build(model, device)
    for size in [(24, 32), (40, 28)]:
        assert_matches(engine, model, [regions(n, size) for n in (20, 0, 50, 1)], 1e-4)
    assert_stayed_on_device(engine)
    assert [layer["operation"] for layer in engine.report["layers"]].count("reduce [300, 8, 4]") == 1


def test_int8_ranges_are_measured_on_live_rows_and_serve_the_device(device):
    model, samples = pyramid("24, 32"), [regions(n) for n in range(0, 48, 3)]
    calib = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    engine = build(model, device, precision="int8", calib=calib, min_similarity=0)
    assert_matches(engine, model, samples[:4], 0.05)
    assert_stayed_on_device(engine)
    assert [layer["precision"] for layer in engine.report["layers"] if layer["multiply_adds"]][-1] == "int8"


def test_a_selection_for_each_class_takes_no_more_kernels_than_one(device):
    def for_classes(count):
        each = "".join(
            f"""own{i} = Gather<axis = 1>(scores, label{i})
                row{i} = Unsqueeze(own{i}, first_two)
                triples{i} = NonMaxSuppression(image, row{i}, limit, overlap, least)
                kept{i} = Gather<axis = 1>(triples{i}, label2)
                boxes{i} = Gather(boxes, kept{i})
            """
            for i in range(count)
        )
        return parse_model(
            f"""m (float[300, 4] boxes, float[300, 40] scores) => (float[n, 4] y) {{
              image = Unsqueeze(boxes, first)
              {each}
              y = Concat<axis = 0>({", ".join(f"boxes{i}" for i in range(count))})
            }}""",
            first=[0],
            first_two=[0, 1],
            limit=[20],
            overlap=np.float32([0.2]),
            least=np.float32([1.5]),
            **{f"label{i}": np.int64(i) for i in range(count)},
        )

    model = for_classes(40)
    engine = build(model, device)
    samples = [scattered_boxes(i, 300, 0) | {"scores": random_array(300, 40, seed=i) + i} for i in (0, 2)]
    assert_matches(engine, model, [*samples, samples[0] | {"scores": samples[0]["scores"] - 9}], 0)
    assert_stayed_on_device(engine)
    assert [layer["operation"] for layer in engine.report["layers"]].count("nms") == 1


@pytest.mark.parametrize("outside", [0.0, 2.5])
def test_tensorflows_crop_and_resize_is_a_loop_over_boxes(outside, device):
    model = parse_model(
        f"""m (float[1, 9, 12, 5] x, float[50, 4] boxes, int64[50] owners) => (float[50, 5, 7, 3] y) {{
          trips = Size(owners)
          y = Loop(trips, yes) <body = b (int64[1] i, bool going) => (bool again, float[5, 7, 3] crop) {{
            next = Add(i, one)
            owner = Slice(owners, i, next)
            after = Add(owner, one)
            image = Slice(x, owner, after, first)
            planes = Transpose<perm = [0, 3, 1, 2]>(image)
            row = Slice(boxes, i, next, first)
            corners = Reshape(row, square)
            roi = Concat<axis = 1>(whole, corners)
            flat = Reshape(roi, eight)
            resized = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize",
                             extrapolation_value = {outside}>(planes, flat, , size)
            crop = Squeeze(resized, first)
            again = Identity(going)
          }}>
        }}""",
        yes=True,
        one=[1],
        first=[0],
        square=[2, 2],
        eight=[8],
        whole=np.float32([[0, 0], [1, 1]]),
        size=[1, 5, 7, 3],
    )
    boxes = np.float32(np.random.default_rng(0).uniform(-0.2, 1.2, (3, 50, 4)))
    boxes[0] = boxes[0].clip(0, 1)
    samples = [
        {"x": random_array(1, 9, 12, 5, seed=i), "boxes": boxes[i], "owners": np.zeros(50, int)} for i in range(3)
    ]
    engine = build(model, device)
    assert_matches(engine, model, samples)
    assert_stayed_on_device(engine)


@pytest.mark.parametrize("transform", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_masks_are_resized_to_their_boxes_and_pasted_as_torchvision_does(transform, device):
    def along(axis, source):
        return f"""from{axis} = Gather(box, at{axis})
            to{axis} = Add(from{axis}, size{axis})
            start{axis} = Max(from{axis}, at0)
            end{axis} = Min(to{axis}, picture{axis})
            first{axis} = Sub(start{axis}, from{axis})
            last{axis} = Sub(end{axis}, from{axis})
            inside{axis} = Slice({source}, first{axis}, last{axis}, at{axis})
            shape{axis} = Shape(inside{axis})
            rest{axis} = Sub(picture{axis}, end{axis})
            other{axis} = Gather(shape{axis}, at{1 - axis})
            before{axis} = Concat<axis = 0>({", ".join([f"start{axis}", f"other{axis}"][:: 1 - 2 * axis])})
            after{axis} = Concat<axis = 0>({", ".join([f"rest{axis}", f"other{axis}"][:: 1 - 2 * axis])})
            zeros_before{axis} = ConstantOfShape(before{axis})
            zeros_after{axis} = ConstantOfShape(after{axis})
            whole{axis} = Concat<axis = {axis}>(zeros_before{axis}, inside{axis}, zeros_after{axis})
            pasted{axis} = Slice(whole{axis}, at0, picture{axis}, at{axis})
        """

    model = parse_model(
        f"""m (float[40, 6, 5] masks, int64[40, 4] boxes, bool[40] passes) => (float[n, 20, 30] y) {{
          kept_masks = Compress<axis = 0>(masks, passes)
          kept_boxes = Compress<axis = 0>(boxes, passes)
          counts = Shape<end = 1>(kept_boxes)
          trips = Squeeze(counts)
          y = Loop(trips, yes, none) <body = b (int64 i, bool going, float[a, 20, 30] so_far) =>
                                               (bool again, float[b, 20, 30] more) {{
            mask = Gather(kept_masks, i)
            box = Gather(kept_boxes, i)
            size0 = Gather(box, at2)
            size1 = Gather(box, at3)
            size = Concat<axis = 0>(size0, size1)
            resized = Resize<mode = "linear", coordinate_transformation_mode = "{transform}">(mask, , , size)
            {along(0, "resized")}
            {along(1, "pasted0")}
            row = Unsqueeze(pasted1, at0)
            more = Concat<axis = 0>(so_far, row)
            again = Identity(going)
          }}>
        }}""",
        yes=True,
        none=np.zeros((0, 20, 30), np.float32),
        picture0=[20],
        picture1=[30],
        **{f"at{i}": [i] for i in range(4)},
    )
    rng = np.random.default_rng(0)
    corners = rng.integers(-9, 18, (4, 40, 2))
    boxes = np.concatenate([corners, np.maximum(rng.integers(1, 60, (4, 40, 2)), 1 - corners)], 2)
    samples = [
        {"masks": random_array(40, 6, 5, seed=i), "boxes": boxes[i], "passes": rng.random(40) < share}
        for i, share in enumerate([0.5, 0, 1, 0.1])
    ]
    engine = build(model, device)
    assert_matches(engine, model, samples)
    assert_stayed_on_device(engine)


@pytest.mark.parametrize(("columns", "on_host"), [(4, []), (4096, ["select"])])
def test_cpu_counts_on_the_host_if_dead_rows_could_cost_much(columns, on_host, monkeypatch):
    monkeypatch.delenv("ANYBATCH_COUNTING")
    model = parse_model(
        f"""g (float[100, 64] x) => (float[n, {columns}] y) {{
          hidden = MatMul(x, w) top = ReduceMax <axes = [1], keepdims = 0> (x) kept = Greater(top, bar)
          [select] rows = Compress <axis = 0> (hidden, kept) y = MatMul(rows, v)
        }}""",
        w=random_array(64, 64) / 8,
        v=random_array(64, columns) / 8,
        bar=np.float32(2.5),
    )
    engine = build(model, "cpu")
    assert_matches(engine, model, [{"x": random_array(100, 64, seed=i)} for i in range(3)])
    assert host_nodes(engine) == on_host
