"""A sample that overflows FP16 gets the right answer, and its neighbours keep their bits."""

import re
import warnings

import numpy as np
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, parse_model, random_array, relative_error

pytestmark = pytest.mark.filterwarnings("error")
LOUD = [1, 2, 6, 10]  # Of 11 samples.


def weights(*shape, seed, gain=1.0):
    return random_array(*shape, seed=seed) * np.float32(gain / np.sqrt(np.prod(shape[1:])))


def samples(*shape, gain=3000):
    x = random_array(11, *shape)
    x[LOUD] *= gain
    return x


def two_convolutions(tail, output="float[1,24,9,7]", *, size=1, group=1, batch=1, **constants):
    """The loud samples fit FP16, and so do the results, but not what lies between the layers."""
    return parse_model(
        f"""g (float[{batch},32,9,7] x) => ({output.replace("[1,", f"[{batch},")} y) {{
            [up] a = Conv <group = {group}, pads = {[size // 2] * 4}> (x, w)
            r = Relu(a)
            [down] b = Conv(r, v)
            {tail}
        }}""",
        w=weights(32, 32 // group, size, size, seed=1, gain=100),
        v=weights(24, 32, 1, 1, seed=2, gain=2e-4),
        **constants,
    )


def attention(gain):
    return parse_model(
        """g (float[1,20,16] x) => (float[1,20,16] y) {
            [query] q = MatMul(x, small) [value] v = MatMul(x, w)
            k = Transpose <perm = [0, 2, 1]> (q) [scores] s = MatMul(q, k) p = Softmax(s) [mix] m = MatMul(p, v)
            scaled = Mul(m, gain) [out] o = MatMul(scaled, small) y = Tanh(o)
        }""",
        small=weights(16, 16, seed=1, gain=2e-4),
        w=weights(16, 16, seed=2, gain=100 / gain),
        gain=np.float32(gain),
    )


IMAGES, TOKENS = samples(32, 9, 7), samples(20, 16)
CASES = {
    "behind a tanh": (two_convolutions("y = Tanh(b)"), IMAGES, "down"),
    "behind a ReLU": (two_convolutions("y = Relu(b)", size=3), IMAGES, "down"),
    "behind an ArgMax": (two_convolutions("y = ArgMax <axis = 1> (b)", "int64[1,1,9,7]"), IMAGES, "down"),
    "depthwise": (two_convolutions("y = Tanh(b)", size=3, group=32), IMAGES, "down"),
    "grouped": (two_convolutions("y = Tanh(b)", size=3, group=4), IMAGES, "down"),
    "in groups of four samples": (two_convolutions("y = Tanh(b)", batch=4), IMAGES, "down"),
    "the input itself": (
        parse_model(
            "g (float[1,8] x) => (float[1,8] y) { [only] h = MatMul(x, w) y = Relu(h) }", w=weights(8, 8, seed=1)
        ),
        samples(8, gain=1e6),
        "only",
    ),
    "attention's values": (attention(1), TOKENS, "mix"),
    "attention's result": (attention(100), TOKENS, "out"),
}


def expected_of(model, x):
    size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    return ort_per_sample(model if size == 1 else two_convolutions("y = Tanh(b)"), x)["y"]


def assert_right(got, expected):
    """The loud samples have FP32's accuracy, and the others FP16's."""
    if got.dtype.kind == "i":
        np.testing.assert_array_equal(got[LOUD], expected[LOUD])
        assert (got == expected).mean() > 0.98
        return
    assert relative_error(got[LOUD], expected[LOUD]) < 1e-4
    assert 1e-5 < relative_error(np.delete(got, LOUD, 0), np.delete(expected, LOUD, 0)) < 1e-2


@pytest.mark.parametrize("name", CASES)
def test_a_sample_that_overflows_is_run_again(name, device):
    model, x, layer = CASES[name]
    engine = anybatch.build(model, device=device, precision="fp16")
    quiet = engine.run(np.delete(x, LOUD, 0))["y"]
    with pytest.warns(UserWarning, match=f"overflowed FP16 at '{layer}'"):
        got = engine.run(x)["y"]
    assert_right(got, expected_of(model, x))
    np.testing.assert_array_equal(np.delete(got, LOUD, 0), quiet)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_batch_rule(engine, x, (2, 7, 33))


@pytest.mark.parametrize("name", CASES)
def test_pinning_the_layers_that_are_named_ends_it(name, device):
    model, x, _ = CASES[name]
    pins = {}
    for _ in range(4):
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            got = anybatch.build(model, device=device, precision="fp16", layer_precision=pins or None).run(x)["y"]
        named = {layer: "fp32" for each in heard for layer in re.findall("'(.*?)'", str(each.message))}
        assert not named.keys() & pins.keys()
        pins |= named
        if not named:
            break
    assert not named
    expected = expected_of(model, x)
    assert (got == expected).mean() > 0.98 if got.dtype.kind == "i" else relative_error(got, expected) < 1e-2


def one_loud_element(channels, size, group):
    """Sample i overflows in one channel of one pixel, which goes through them all, or for odd i nowhere."""
    count = 2 * 45
    x = np.abs(random_array(count, channels, 5, 9))
    for i in range(0, count, 2):
        x[i, -1 - i % channels, i // 2 // 9, i // 2 % 9] = 1000
    w = np.zeros((channels, channels // group, size, size), np.float32)
    w[np.arange(channels), np.arange(channels) % (channels // group), size // 2, size // 2] = 100
    model = parse_model(
        f"""g (float[1,{channels},5,9] x) => (float[1,16,5,9] y) {{
            a = Conv <group = {group}, pads = {[size // 2] * 4}> (x, w) r = Relu(a) b = Conv(r, v) y = Tanh(b)
        }}""",
        w=w,
        v=np.abs(weights(16, channels, 1, 1, seed=2, gain=1e-5))
        + np.float32(1e-4) * (np.arange(16) == 0)[:, None, None, None],
    )
    return model, x


@pytest.mark.parametrize("shape", [(64, 1, 1), (64, 3, 1), (24, 3, 1), (13, 1, 1), (24, 3, 24), (7, 3, 7)], ids=str)
@pytest.mark.parametrize("variant", [None, 0, 1, 2, 3, 5, 8, 13])
def test_one_element_is_enough_and_blames_no_neighbour(shape, variant, device, monkeypatch):
    if variant is not None:
        if device == "cpu":
            pytest.skip("only a GPU has variants")
        monkeypatch.setenv("ANYBATCH_CUDA_VARIANT", str(variant))
    model, x = one_loud_element(*shape)
    engine = anybatch.build(model, device=device, precision="fp16")
    with pytest.warns(UserWarning, match="overflowed FP16"):
        got = engine.run(x)["y"]
    np.testing.assert_array_equal(got[1::2], engine.run(x[1::2])["y"])
    np.testing.assert_allclose(got[::2], ort_per_sample(model, x[::2])["y"], atol=1e-5)


@pytest.mark.parametrize("variant", range(0, 24, 3))
def test_an_overflow_on_the_way_into_a_convolution(variant, gpu, monkeypatch):
    """A joint kernel does the scaling that makes the second layer's input, and keeps it in registers."""
    monkeypatch.setenv("ANYBATCH_CUDA_VARIANT", str(variant))
    model = parse_model(
        """g (float[1,64,9,7] x) => (float[1,64,9,7] y) {
            a = Conv(x, w) mean = GlobalAveragePool(a) size = Abs(mean) gated = Mul(a, size)
            [down] b = Conv(gated, v) y = Tanh(b)
        }""",
        w=weights(64, 64, 1, 1, seed=1),
        v=weights(64, 64, 1, 1, seed=2, gain=3e-4),
    )
    x = samples(64, 9, 7, gain=1000)
    with pytest.warns(UserWarning, match="overflowed FP16 at 'down'"):
        got = anybatch.build(model, device="cuda", precision="fp16").run(x)["y"]
    assert_right(got, ort_per_sample(model, x)["y"])


@pytest.mark.parametrize(
    ("output", "tail"),
    [
        ("int64[4,N]", "big = Greater(b, half) y = NonZero(big)"),
        ("float[1,24,9,7]", "t = Tanh(b) f = Add(t, half) i = Cast <to = 7> (f) y = Gather(table, i)"),
    ],
)
def test_an_overflow_neither_misleads_a_host_step_nor_makes_a_bad_index(output, tail, device):
    model = two_convolutions(tail, output, half=np.float32(0.5), table=random_array(2))
    with pytest.warns(UserWarning, match="overflowed FP16"):
        got = anybatch.build(model, device=device, precision="fp16").run(IMAGES)["y"]
    for i in LOUD:
        expected = ort_per_sample(model, IMAGES[i : i + 1])["y"][0]
        np.testing.assert_array_equal(got[i][..., : expected.shape[-1]], expected)


def test_masks_and_missing_values_are_no_overflow(device):
    model = parse_model(
        """g (float[1,6,8] x) => (float[1,6,8] y) {
            q = MatMul(x, w) k = Transpose <perm = [0, 2, 1]> (q) s = MatMul(q, k) m = Add(s, mask) p = Softmax(m)
            y = MatMul(p, q)
        }""",
        w=weights(8, 8, seed=1),
        mask=np.triu(np.full((6, 6), -np.inf, np.float32), 1),
    )
    x = random_array(3, 6, 8)
    x[1, 2, 3] = np.nan
    got = anybatch.build(model, device=device, precision="fp16").run(x)["y"]
    assert relative_error(got[::2], ort_per_sample(model, x[::2])["y"]) < 1e-2
    assert np.isnan(got[1, 2]).all()


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", CASES)
def test_tensors_on_a_gpu_are_run_again_too(name, torch):
    model, x, layer = CASES[name]
    engine = anybatch.build(model, device="cuda", precision="fp16")
    with pytest.warns(UserWarning, match=f"'{layer}'.*, so it was run again"):
        assert_right(np.asarray(engine.run(torch.tensor(x).cuda())["y"]), expected_of(model, x))


def test_a_queued_run_gives_nan_and_the_next_call_warns(torch):
    model, x, _ = CASES["behind a tanh"]
    engine, stream = anybatch.build(model, device="cuda", precision="fp16"), torch.cuda.Stream()
    quiet = np.delete(x, LOUD, 0)
    expected, on_gpu = engine.run(quiet)["y"], torch.tensor(x).cuda()
    for _ in range(2):
        got = np.asarray(engine.run(on_gpu, stream=stream.cuda_stream)["y"])
        assert np.isnan(got[LOUD]).all()
        np.testing.assert_array_equal(np.delete(got, LOUD, 0), expected)
        with pytest.warns(UserWarning, match="'down', in an earlier run"):
            np.testing.assert_array_equal(engine.run(quiet)["y"], expected)
        same_batch = engine.run(on_gpu[[0] * len(x)], stream=stream.cuda_stream)["y"]
        np.testing.assert_array_equal(np.asarray(same_batch), expected[[0] * len(x)])


@pytest.mark.parametrize("name", ["behind an ArgMax", "in groups of four samples"])
def test_a_queued_run_waits_where_nan_could_not_mark_one_row(name, torch):
    model, x, _ = CASES[name]
    x = np.concatenate([x, x[:1] / 2])
    engine, stream = anybatch.build(model, device="cuda", precision="fp16"), torch.cuda.Stream()
    with pytest.warns(UserWarning, match="so it was run again"):
        got = engine.run(torch.tensor(x).cuda(), stream=stream.cuda_stream)["y"]
    assert_right(np.asarray(got), expected_of(model, x))
