"""What the Python package adds to the engine: the forms in which it takes models, options and inputs."""

import gc
import logging
import pickle
import signal
import subprocess
import sys
import threading
import time

import ml_dtypes
import numpy as np
import onnx
import pytest

import anybatch
from helpers import classifier, ort_per_sample, parse_model, random_array, relative_error, write_photographs

X = random_array(5, 3, 32, 32) + random_array(5, 3, 1, 1)


def identity(dtype, shape="1,3"):
    model = parse_model(f"same ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")
    return anybatch.build(model, device="cpu")


def slow_model():
    layers = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(20))
    return parse_model(
        f"""slow (float[1,1] x) => (float[1,1] y) {{
            x0 = Add(x, wide) {layers} y = ReduceMax<axes = [1]>(x20)
        }}""",
        wide=random_array(1, 1 << 16),
    )


def test_a_model_is_a_path_or_bytes_or_a_proto(tmp_path, device):
    model = classifier()
    file = tmp_path / "modèle 1.onnx"
    onnx.save(model, file)
    expected = ort_per_sample(model, X)["logits"]
    for source in (file, str(file), file.read_bytes(), model):
        assert relative_error(anybatch.build(source, device=device).run({"images": X})["logits"], expected) < 1e-5
    with pytest.raises(anybatch.Error, match="a path, bytes or an onnx"):
        anybatch.build(42)


def test_an_engine_describes_its_tensors():
    engine = identity("int32", "batch,T,3")
    assert engine.inputs == [anybatch.TensorInfo("x", np.dtype("int32"), ("batch", "T", 3), 0, False)]
    assert [info.name for info in engine.outputs] == ["y"]


def test_arrays_of_any_strides_and_lists_of_samples_give_the_same_bits(device):
    engine = anybatch.build(classifier(), device=device)
    expected = engine.run(X)["logits"]
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    strided = np.repeat(X, 2, axis=3)[..., ::2]
    forms = [np.asfortranarray(X), strided, X.astype(">f4"), unaligned, X.astype(float), X.tolist(), list(X)]
    for given in [*forms, tuple(X[:, None])]:
        np.testing.assert_array_equal(engine.run(given)["logits"], expected, strict=True)
    assert engine.run([])["logits"].shape == engine.run(X[:0])["logits"].shape == (0, 10)


def test_nested_lists_of_different_lengths_are_samples():
    outputs = identity("int64", "1,T").run([[1, 2, 3], [4]])
    assert outputs["y"].tolist() == [[1, 2, 3], [4, 0, 0]]
    assert outputs["y.shape"].tolist() == [[3], [1]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "double", "bfloat16"])
def test_every_type_crosses_both_ways(dtype):
    x = np.array([[0, 1, 100], [7, 0, 3]]).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    np.testing.assert_array_equal(identity(dtype).run(x)["y"], x, strict=True)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("float", [0.1, np.inf, np.nan]), ("float", [1, 2, 2**24]), ("int32", [1, -(2**31), 3]), ("int32", [1.0, 2, 3])],
)
def test_numpys_default_types_are_converted(dtype, values):
    got = identity(dtype).run(np.array([values]))["y"]
    np.testing.assert_array_equal(got, np.array([values], "float32" if dtype == "float" else dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "given", "cause"),
    [
        ("int32", [[1, 2**31, 3]], "2147483648"),
        ("int32", [[1, 2.5, 3]], "2.5"),
        ("int32", [[1, np.nan, 3]], "nan"),
        ("float", [[1, 1e300, 3]], "1e\\+300"),
        ("float", [[1, 2**24 + 1, 3]], "16777217"),
        ("float", np.ones((1, 3), np.uint8), "uint8, but the model takes float32"),
        ("float", np.ones((1, 3), complex), "complex128"),
        ("float", None, "no array of numbers"),
    ],
)
def test_values_that_would_not_survive_are_refused(dtype, given, cause):
    with pytest.raises(anybatch.Error, match=f"input 'x': .*{cause}") as refusal:
        identity(dtype).run(given)
    assert refusal.value.kind == "bad_input"


def test_outputs_are_the_callers_own():
    model = parse_model(
        "pair (float[1,3] x) => (float[1,3] y, float[1,3] z) { y = Identity(x) z = Identity(c) }", c=X[:1, 0, 0, :3]
    )
    engine = anybatch.build(model, device="cpu")
    x = np.ones((1, 3), np.float32)
    for output in engine.run(x).values():
        output[:] = 0
    again = engine.run(x)
    del engine
    gc.collect()
    np.testing.assert_array_equal(again["y"], np.ones((1, 3)))
    np.testing.assert_array_equal(again["z"], X[:1, 0, 0, :3])


def test_engines_and_errors_pickle(tmp_path, device):
    files = write_photographs(tmp_path, 3)
    engine = anybatch.build(classifier(), device=device, precision="fp16", preprocess="imagenet", max_memory="64M")
    copy = pickle.loads(pickle.dumps(engine))
    assert copy.report["device"] == engine.report["device"]
    np.testing.assert_array_equal(copy.run(files)["logits"], engine.run(files)["logits"])
    with pytest.raises(anybatch.Error, match="'pictures'") as refusal:
        engine.run({"pictures": X})
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (str(error), error.kind) == (str(refusal.value), "bad_input")


def test_options_take_python_values():
    model = parse_model("same (float[T,N,2] x) => (float[T,N,2] y) { y = Neg(x) }")
    options = {"batch_axis": {"x": 1}, "shapes": [{"x": (4, 1, 2)}], "tune_batch": (1, 4), "threads": np.int64(1)}
    engine = anybatch.build(model, max_memory=2**30, calib=None, ignore_cached_kernels=True, **options)
    assert engine.inputs[0].batch_axis == 1
    assert engine.report["layers"]
    with pytest.raises(anybatch.Error, match="no option 'batch_size'"):
        anybatch.build(model, batch_size=4)


def test_names_in_options_may_hold_commas():
    model = parse_model("same (float[T,N,2] x) => (float[T,N,2] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "x, y"
    assert anybatch.build(model, batch_axis={"x, y": 1}, shapes={"x, y": (4, 1, 2)}).inputs[0].batch_axis == 1


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("threads", -1, "-1"),
        ("threads", 2.0, "2.0"),
        ("threads", True, "true"),
        ("threads", 2**70, str(2**70)),
        ("max_memory", -0.5, "-0.5"),
        ("min_similarity", float("nan"), "nan"),
        ("tune_batch", np.int32([4, 0]), "4,0"),
        ("shapes", {"images": (1, -3)}, "images:1x-3"),
        ("batch_axis", {"images": "old", "logits": 0}, "images:old,logits:0"),
        ("layer_precision", {"*": 8}, "*:8"),
    ],
)
def test_bad_value_is_refused_as_its_text_is(name, value, text):
    refusals = []
    for given in (value, text):
        with pytest.raises(anybatch.Error) as refusal:
            anybatch.build(classifier(), **{name: given})
        refusals.append(refusal.value.args)
    assert refusals[0] == refusals[1]
    assert refusals[0][0] == f"option {name}: cannot read '{text}'"


def test_calib_takes_arrays_iterables_and_files(tmp_path):
    x = random_array(32, 3, 32, 32) + random_array(32, 3, 1, 1)
    np.save(tmp_path / "x.npy", x)
    forms = [
        x,
        x.astype(float),
        {"images": x},
        list(x),
        iter([x[:3], x[3:]]),
        tmp_path / "x.npy",
        {"images": tmp_path / "x.npy"},
    ]
    first, *others = (anybatch.build(classifier(), precision="int8", calib=calib).run(X)["logits"] for calib in forms)
    for other in others:
        np.testing.assert_array_equal(other, first)

    def failing():
        yield x
        raise KeyError("the loader's own")

    with pytest.raises(KeyError, match="the loader's own"):
        anybatch.build(classifier(), precision="int8", calib=failing())


def test_warnings_point_at_the_caller_and_notes_are_logged(caplog):
    mixing = parse_model("share (float[batch,3] x) => (float[batch,3] y) { total = ReduceMax(x) y = Sub(x, total) }")
    with caplog.at_level(logging.INFO, "anybatch"), pytest.warns(UserWarning, match="sample") as caught:
        engine = anybatch.build(mixing)
    assert caught[0].filename == __file__
    assert engine.report["device"].split()[0].lower() in caplog.text.lower()


def test_a_run_lets_other_threads_go_on():
    engine = anybatch.build(slow_model(), device="cpu", threads=1)
    running = threading.Thread(target=engine.run, args=[random_array(64, 1)])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # This thread now gets its turns only if the run lets go of the GIL.
    try:
        running.start()
        turns = 0
        while running.is_alive():
            turns += 1
            time.sleep(0)
    finally:
        sys.setswitchinterval(interval)
    assert turns > 20


def test_ctrl_c_ends_a_long_run_and_the_engine_lives_on(tmp_path):
    onnx.save(slow_model(), tmp_path / "slow.onnx")
    script = """if True:
        import signal, sys, numpy as np, anybatch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        engine = anybatch.build(sys.argv[1], device="cpu", threads=2)
        hours = np.arange(2_000_000, dtype=np.float32)[:, None]
        try:
            print("running", flush=True)
            engine.run(hours)
        except KeyboardInterrupt:
            print(engine.run(hours[:2])["y"].shape)
    """
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "slow.onnx"], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "running\n"
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "(2, 1)\n"
        finally:
            child.kill()


def test_tied_weights_count_once(device):
    steps = " ".join(f"m{i} = MatMul(h{i}, w) h{i + 1} = Tanh(m{i})" for i in range(40))
    model = parse_model(f"g (float[1,512] h0) => (float[1,512] h40) {{ {steps} }}", w=random_array(512, 512) / 30)
    engine = anybatch.build(model, device=device, max_memory="3M")  # The weights are 1 MiB.
    assert engine.report["weight_bytes"] == 512 * 512 * 4
    x = random_array(3, 512, seed=1)
    assert relative_error(engine.run(x)["h40"], ort_per_sample(model, x)["h40"]) < 1e-4
