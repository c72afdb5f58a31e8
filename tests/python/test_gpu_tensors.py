"""Tensors and images that stay on the GPU. A run from the host's memory gives the expected bits."""

import numpy as np
import pytest

import anybatch
from helpers import classifier, parse_model, random_array, random_pixels
from random_encoder import RandomEncoder

pytestmark = pytest.mark.usefixtures("gpu")
X = random_array(9, 3, 32, 32)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def engine():
    return anybatch.build(classifier(), device="cuda", precision="fp16", tune_batch=[])


def assert_same_as_from_the_host(engine, on_gpu, on_host):
    got, expected = engine.run(on_gpu), engine.run(on_host)
    assert got.keys() == expected.keys()
    for name, value in got.items():
        assert isinstance(value, anybatch.DeviceArray)
        assert (value.shape, value.dtype) == (expected[name].shape, expected[name].dtype)
        np.testing.assert_array_equal(np.asarray(value), expected[name])


@pytest.mark.parametrize("name", ["torch", "cupy", "jax.numpy"])
def test_each_library_gives_and_takes_tensors(name, engine, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    library = pytest.importorskip(name)
    x = library.asarray(X, device="cuda") if name == "torch" else library.asarray(X)
    # All are kept, so each run has other addresses than the last.
    results = [library.from_dlpack(engine.run(x[first : first + 4])["logits"]) for first in range(6)]
    for first, logits in enumerate(results):
        assert logits.__dlpack_device__()[0] == 2
        assert logits.tolist() == engine.run(X)["logits"][first : first + 4].tolist()


def test_an_output_is_shared_not_copied(torch, engine):
    logits = engine.run(torch.tensor(X).cuda())["logits"]
    assert torch.from_dlpack(logits).data_ptr() == torch.from_dlpack(logits).data_ptr()


@pytest.mark.parametrize("queued", [False, True])
def test_a_run_follows_the_stream_that_writes_its_input(torch, engine, queued):
    expected, source = engine.run(X)["logits"], torch.tensor(X).cuda()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for turn in range(8):
        with torch.cuda.stream(streams[turn % 2]):
            x = torch.zeros_like(source[:2])
            torch.cuda._sleep(5_000_000)
            x.copy_(source[turn : turn + 2])
            logits = engine.run(x, stream=streams[turn % 2].cuda_stream if queued else None)["logits"]
            x.zero_()
        results.append(torch.from_dlpack(logits).clone())  # On a third stream.
    for turn, logits in enumerate(results):
        np.testing.assert_array_equal(logits.cpu(), expected[turn : turn + 2])


def test_tensors_as_people_have_them(torch, engine):
    x = torch.tensor(X).cuda()
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for given in (x.to(memory_format=torch.channels_last), unaligned, x.double(), list(x), [X[0], *x[1:]]):
        assert_same_as_from_the_host(engine, given, X)
    assert_same_as_from_the_host(engine, x[::2], X[::2])
    assert_same_as_from_the_host(engine, x[:0], X[:0])


@pytest.mark.parametrize("size", [1, 16, 37, 4096, 5000])
def test_a_long_list_of_scattered_samples(torch, size):
    engine = anybatch.build(parse_model(f"g (uint8[1,{size}] x) => (uint8[1,{size}] y) {{ y = Identity(x) }}"))
    x = np.random.default_rng(size).integers(0, 256, (600, size + 1), np.uint8)
    samples = [row[1:] for row in torch.tensor(x).cuda()][::-1]
    samples[300] = samples[300].cpu()
    np.testing.assert_array_equal(np.asarray(engine.run(samples)["y"]), x[::-1, 1:])


MODELS = {
    "groups of two": "g (float[2,8] x) => (float[2,8] y) { y = Tanh(x) }",
    "ragged": "g (float[1,8] x) => (int64[2,N] y, float[1,8] z) { z = Relu(x) y = NonZero(z) }",
    "batch on the second axis": "g (float[batch,8] x) => (float[8,batch] y) { y = Transpose(x) }",
    "an input as output": "g (float[1,8] x) => (float[1,8] y, bool[1,8] z) { y = Identity(x) z = IsNaN(x) }",
}


@pytest.mark.parametrize("name", MODELS)
def test_any_model_takes_them(torch, name):
    engine = anybatch.build(parse_model(MODELS[name]), device="cuda")
    for x in (random_array(4, 8), random_array(5, 8)):
        assert_same_as_from_the_host(engine, torch.tensor(x).cuda(), x)


def test_refusals(torch):
    model = parse_model("g (float[1,4] x, int32[1] i) => (float[1,1] y) { y = Gather<axis = 1>(x, i) }")
    engine, x = anybatch.build(model, device="cuda"), torch.rand(3, 4).cuda()
    for indices, message in [([0, 4, 1], "sample 1"), ([0, 2**40, 1], "int32")]:
        with pytest.raises(anybatch.Error, match=message):
            engine.run({"x": x, "i": torch.tensor(indices).cuda()}, stream=0)
    assert np.asarray(engine.run({"x": x, "i": [0, 1, 2]})["y"]).ravel().tolist() == x.diagonal().tolist()
    with pytest.raises(anybatch.Error, match="host memory"):
        anybatch.build(model, device="cpu").run({"x": x, "i": [0, 1, 2]})


@pytest.mark.parametrize("size", [4, 48])
def test_int8_refuses_bytes_for_fractions(torch, size):
    x = np.random.default_rng(0).random((40, 3, size, size), np.float32)
    engine = anybatch.build(classifier(size=size), device="cuda", precision="int8", calib=x, min_similarity=0)
    x[3, 0, 0, 0] = 1000 if size > 4 else 3  # An ordinary outlier.
    expected, stream = engine.run(x)["logits"], torch.cuda.Stream()
    np.testing.assert_array_equal(np.asarray(engine.run(torch.tensor(x).cuda())["logits"]), expected)
    x[37] *= 255
    with pytest.raises(anybatch.Error, match="sample 37 lies far outside the calibrated range"):
        engine.run(torch.tensor(x).cuda())
    queued = np.asarray(engine.run(torch.tensor(x).cuda(), stream=stream.cuda_stream)["logits"])
    assert np.isnan(queued[37]).all()
    np.testing.assert_array_equal(np.delete(queued, 37, 0), np.delete(expected, 37, 0))
    with pytest.warns(UserWarning, match="input 'images' lay far outside"):
        engine.run(x[:2])


@pytest.mark.parametrize(
    ("declared", "preprocess"),
    [
        ("float[1,3,48,48]", "imagenet"),
        ("float[1,3,40,64]", "yolo"),
        ("float16[1,3,64,64]", "yolox"),
        ("float[1,1,33,17]", "stretch,bicubic"),
        ("uint8[1,H,W,3]", "stretch"),
        ("double[2,50,50,3]", "crop,bgr"),
    ],
)
def test_images_become_the_same_tensors_as_on_the_host(declared, preprocess):
    model = parse_model(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    images = [anybatch.Image(random_pixels(*size, seed=i)) for i, size in enumerate([(1, 1), (48, 48), (900, 1300)])]
    images += [anybatch.Image(random_pixels(90, 70)[:, 5:35], "bgr"), anybatch.Image(random_pixels(20, 99)[..., 0])]
    # With one thread, several images go to the GPU together.
    options = {"preprocess": preprocess, "threads": 1}
    got, expected = (anybatch.build(model, device=name, **options).run(images) for name in ("cuda", "cpu"))
    assert got.keys() == expected.keys()
    for name, value in got.items():
        np.testing.assert_array_equal(value, expected[name])


def test_a_queued_run_with_a_bad_index_gives_nan_and_the_next_call_names_the_sample(torch):
    table = random_array(10, 4)
    model = parse_model("m (int64[batch, n] ids) => (float[batch, n, 4] y) { y = Gather(table, ids) }", table=table)
    engine, stream = anybatch.build(model, device="cuda"), torch.cuda.Stream()
    ids = np.arange(15).reshape(5, 3) % 10
    bad = torch.tensor(ids).cuda()
    bad[3, 1] = 10
    with pytest.raises(anybatch.Error, match="out of range in sample 3"):
        engine.run(bad)
    got = np.asarray(engine.run(bad, stream=stream.cuda_stream)["y"])
    assert np.isnan(got[3]).all()
    np.testing.assert_array_equal(np.delete(got, 3, 0), table[np.delete(ids, 3, 0)])
    with pytest.warns(UserWarning, match="out of range in sample 3 in an earlier run"):
        np.testing.assert_array_equal(engine.run(ids)["y"], table[ids])


def test_a_list_of_unlike_lengths_on_the_gpu_and_on_the_host(torch):
    encoder = RandomEncoder(1, layers=["add_attention", "add_context"])
    engine = anybatch.build(encoder.model(), device="cuda", precision="fp16", tune_batch=[])
    texts = encoder.texts([7, 90, 7, 3, 33, 200])
    mixed = {name: [torch.tensor(x).cuda() if len(x) != 33 else x for x in samples] for name, samples in texts.items()}
    assert_same_as_from_the_host(engine, mixed, texts)
