"""An engine shares its GPU with PyTorch: with other threads, other streams, and an allocator that reuses memory."""

import gc
import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import anybatch
from helpers import CLASSIFIER_SAMPLES as X
from helpers import classifier, parse_model

pytestmark = pytest.mark.usefixtures("gpu")
BUSY = 20_000_000  # Cycles for which a stream sleeps, so that a run behind it stays queued.


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def fp16_classifier(**options):
    return anybatch.build(classifier(), device="cuda", precision="fp16", **options)


@pytest.fixture(scope="module")
def engine():
    return fp16_classifier(tune_batch=[])


def test_another_thread_may_synchronize_the_device(torch):
    stop, failures, turns = threading.Event(), [], [0]

    def synchronize():
        while not stop.is_set():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                failures.append(error)
            turns[0] += 1

    x = np.concatenate([X, X[::-1] / 2, X / 3])
    on_gpu = torch.tensor(x).cuda()
    neighbour = threading.Thread(target=synchronize)
    neighbour.start()
    try:
        engine = fp16_classifier()
        expected = engine.run(x)["logits"]
        for run in range(1000):  # More batch sizes than graphs are kept, so each run builds one.
            batch = 1 + run * 7 % len(x)
            got = engine.run((x if run % 2 else on_gpu)[:batch])["logits"]
            np.testing.assert_array_equal(np.asarray(got), expected[:batch])
    finally:
        stop.set()
        neighbour.join()
    assert turns[0] > 100
    assert not failures


@pytest.mark.parametrize("written_on", ["the run's stream", "the current stream"])
@pytest.mark.parametrize("strided", [False, True])
def test_an_input_that_is_dropped_at_once_on_a_busy_stream(torch, engine, strided, written_on):
    expected, source, side = engine.run(X)["logits"], torch.tensor(X).cuda(), torch.cuda.Stream()
    results = []
    for turn in range(20):
        x = torch.zeros_like(source[:4])
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY)
        given = x.transpose(2, 3) if strided else x
        with torch.cuda.stream(side if written_on == "the run's stream" else torch.cuda.current_stream()):
            given.copy_(source[turn : turn + 4])
        results.append(engine.run(given, stream=side.cuda_stream)["logits"])
        del x, given
        [torch.full_like(source[:4], 7) for _ in range(3)]  # They take any memory that has been freed.
    for turn, logits in enumerate(results):
        np.testing.assert_array_equal(np.asarray(logits), expected[turn : turn + 4])


def test_inputs_are_let_go_once_they_are_read(torch, engine):
    side = torch.cuda.Stream()
    x = torch.tensor(X).cuda()
    alive = weakref.ref(x.untyped_storage())
    engine.run(x, stream=side.cuda_stream)
    del x
    side.synchronize()
    engine.run(X)
    gc.collect()
    assert alive() is None


def test_a_queued_run_outlives_its_engine(torch, engine):
    side, own = torch.cuda.Stream(), fp16_classifier(tune_batch=[])
    own.run(torch.tensor(X).cuda(), stream=side.cuda_stream)
    with torch.cuda.stream(side):
        torch.cuda._sleep(10 * BUSY)
    logits = torch.from_dlpack(own.run(torch.tensor(X).cuda(), stream=side.cuda_stream)["logits"])
    del own
    gc.collect()
    np.testing.assert_array_equal(logits.cpu(), engine.run(X)["logits"])


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_any_strides(dtype):
    cupy = pytest.importorskip("cupy")
    declared = {"float32": "float"}.get(dtype, dtype) + "[1,H,W]"
    engine = anybatch.build(parse_model(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"), device="cuda")
    x = np.random.default_rng(0).integers(0, 250, (6, 7, 300)).astype(dtype)
    views = [
        lambda x, _: x.transpose(2, 0, 1),
        lambda x, _: x[::-1, 1::2, ::-3],
        lambda x, library: library.broadcast_to(x[:, :1], (6, 4, 300)),
    ]
    for view in views:
        np.testing.assert_array_equal(np.asarray(engine.run(view(cupy.asarray(x), cupy))["y"]), view(x, np))


def test_a_tensor_whose_gpu_is_not_pytorchs_current_one(torch, engine, monkeypatch):
    """One card stands for two: PyTorch is told that another is current."""
    x, current, real_scope = torch.tensor(X).cuda(), [1], torch.cuda.device

    @contextmanager
    def scope(ordinal):
        before, current[0] = current[0], ordinal
        with real_scope(ordinal):
            yield
        current[0] = before

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(torch.cuda, "device", type("device", (), {"__new__": lambda _, ordinal: scope(ordinal)}))
    np.testing.assert_array_equal(np.asarray(engine.run(x)["logits"]), engine.run(X)["logits"])
    assert current == [1]
