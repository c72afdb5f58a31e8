"""Layers that would be slow as they are written: their plans for an H100, and their results."""

import json
import re
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, parse_model, random_array, relative_error, run_command
from onnx_helpers import assert_matches_ort, assert_same, one_node, run_once


@dataclass
class Layer:
    """Nodes from `x` to `y`. A name in `weights` has the given array, or random numbers of the given shape."""

    nodes: str
    shape: tuple  # Of x, after the batch. The axes in `free` may be left free.
    free: tuple
    plan: str  # The kinds of its kernels, without the first convolution and what comes before it.
    weights: dict = field(default_factory=dict)
    opset: int = 17

    def model(self, *, free=False):
        sizes = ",".join(f"n{i}" if free and i in self.free else str(size) for i, size in enumerate(self.shape))
        weights = {
            name: random_array(*value, seed=i) / np.float32(np.prod(value[1:]) ** 0.5)
            if type(value) is tuple
            else value
            for i, (name, value) in enumerate(self.weights.items())
        }
        return parse_model(f"g (float[batch,{sizes}] x) => (y) {{ {self.nodes} }}", self.opset, **weights)


def between_convolutions(nodes, plan, channels=(32, 32), size=(18, 22), *, fixed=False, **weights):
    """Nodes from `a` to `b`, inside a network."""
    ones = (1,) * len(size)
    weights |= {"first": (channels[0], 8, *ones), "last": (8, channels[1], *ones)}
    text = f"a = Conv(x, first) {nodes} y = Conv(b, last)"
    return Layer(text, (8, *size), () if fixed else tuple(range(1, len(size) + 1)), f"{plan} conv map32", weights)


def attention(heads, shared_heads, width, plan):
    nodes = f"""
        q = MatMul(x, wq) kk = MatMul(x, wk) k = Add(kk, bias) v = MatMul(x, wv)
        a = Attention<q_num_heads = {heads}, kv_num_heads = {shared_heads}>(q, k, v) y = MatMul(a, wo)"""
    all_, shared = heads * width, shared_heads * width
    weights = {"wq": (64, all_), "wk": (64, shared), "wv": (64, shared), "bias": (shared,), "wo": (all_, 8)}
    return Layer(nodes, (70, 64), (0,), plan, weights, 23)


LARGE = (70, 90)
LAYERS = {
    "instance norm": between_convolutions(
        "n = InstanceNormalization(a, g, h) b = Relu(n)", "reduce32 " * 3 + "map", size=LARGE, g=(32,), h=(32,)
    ),
    "norm of a product": between_convolutions(
        "t = Transpose<perm = [0, 2, 3, 1]>(a) n = LayerNormalization(t, g, h) b = Transpose<perm = [0, 3, 1, 2]>(n)",
        "reduce",
        (80, 80),
        g=(80,),
        h=(80,),
    ),
    "mixing tokens": Layer(
        """a = MatMul(x, w) n = LayerNormalization(a, g) t = Transpose<perm = [0, 2, 1]>(n) m = MatMul(t, mix)
           back = Transpose<perm = [0, 2, 1]>(m) s = Add(back, a) y = LayerNormalization(s, g)""",
        (40, 8),
        (),
        "reduce conv reduce32",
        {"w": (8, 96), "g": (96,), "mix": (40, 40)},
    ),
    "branches": between_convolutions(
        """l1 = Conv<pads = [1, 1, 1, 1]>(a, w) l2 = Conv<pads = [1, 1, 1, 1]>(l1, v)
           l3 = Conv<pads = [1, 1, 1, 1]>(l2, w) r1 = Conv<pads = [1, 1, 1, 1]>(a, v)
           r2 = Conv<pads = [1, 1, 1, 1]>(r1, w) r3 = Conv<pads = [1, 1, 1, 1]>(r2, v)
           p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a) b = Concat<axis = 1>(l3, r3, p)""",
        "conv " * 6 + "reduce",
        (32, 96),
        w=(32, 32, 3, 3),
        v=(32, 32, 3, 3),
    ),
    "odd channels": between_convolutions(
        """r = Relu(a) d = Conv<group = 18, pads = [1, 1, 1, 1]>(r, depthwise, h) m = GlobalAveragePool(d)
           s = Conv(m, squeeze) t = Relu(s) e = Conv(t, excite) gate = Sigmoid(e) g = Mul(d, gate)
           c = Conv<pads = [1, 1, 1, 1]>(g, w, h) sum = Add(c, r)
           b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(sum)""",
        "depthwise reduce conv conv map conv reduce",
        (18, 18),
        depthwise=(18, 1, 3, 3),
        squeeze=(5, 18, 1, 1),
        excite=(18, 5, 1, 1),
        w=(18, 18, 3, 3),
        h=(18,),
    ),
    "odd channels that are resized": between_convolutions(
        'r = Resize<mode = "linear">(a, "", scales) b = Pad<mode = "reflect">(r, pads)',
        "map map map",
        (27, 27),
        scales=np.float32([1, 1, 2, 2]),
        pads=np.array([0, 0, 1, 2, 0, 0, 3, 1]),
    ),
    "norm of a concat": between_convolutions(
        """c1 = Conv(a, w1) c2 = Conv<pads = [1, 1, 1, 1]>(a, w2) j = Concat<axis = 1>(c1, c2)
           m = Mul(j, g) z = Add(m, h) gate = Sigmoid(z) b = Mul(z, gate)""",
        "conv conv",
        w1=(8, 32, 1, 1),
        w2=(24, 32, 3, 3),
        g=(32, 1, 1),
        h=(32, 1, 1),
    ),
    "small instance norm": between_convolutions("b = InstanceNormalization(a, g, h)", "reduce", g=(32,), h=(32,)),
    "group norm": between_convolutions(
        """s = Shape(a) r = Reshape(a, groups) n = InstanceNormalization(r, ones, zeros) back = Reshape(n, s)
           m = Mul(back, g) z = Add(m, h) gate = Sigmoid(z) b = Mul(z, gate)""",
        "reduce32 " * 3 + "map",
        size=LARGE,
        groups=np.array([0, 8, -1]),
        ones=np.ones(8, np.float32),
        zeros=np.zeros(8, np.float32),
        g=(32, 1, 1),
        h=(32, 1, 1),
    ),
    "softmax over channels": Layer(
        "a = Conv(x, w) y = Softmax<axis = 1>(a)", (8, 18, 22), (1, 2), "reduce32", {"w": (21, 8, 1, 1)}
    ),
    "softmax over a vocabulary": Layer(
        "a = MatMul(x, w) y = Softmax(a)", (2, 8), (0,), "reduce32 reduce32 map32 " * 2, {"w": (8, 40001)}
    ),
    "small groups": between_convolutions(
        "b = Conv<group = 16, pads = [1, 1, 1, 1]>(a, w)", "grouped", (64, 64), w=(64, 4, 3, 3)
    ),
    "groups of 24 with a stride": between_convolutions(
        "c = Conv<group = 3, pads = [1, 1, 1, 1], strides = [2, 2]>(a, w, h) b = Relu(c)",
        "grouped",
        (72, 72),
        w=(72, 24, 3, 3),
        h=(72,),
    ),
    "dilated groups of 32": between_convolutions(
        "c = Conv<group = 2, pads = [2, 2, 2, 2], dilations = [2, 2]>(a, w) b = Add(c, a)",
        "grouped",
        (64, 64),
        (5, 7),
        w=(64, 32, 3, 3),
    ),
    "groups along a line": between_convolutions(
        "b = Conv<group = 6, pads = [2, 2]>(a, w)", "grouped", (48, 96), (300,), w=(96, 8, 5)
    ),
    "depthwise with a multiplier": between_convolutions(
        "b = Conv<group = 32, strides = [2, 2]>(a, w)", "grouped", (32, 64), w=(64, 1, 3, 3)
    ),
    "wide depthwise": between_convolutions(
        "b = Conv<group = 32, pads = [15, 15]>(a, w)", "depthwise", size=(50,), w=(32, 1, 31)
    ),
    "layer scale": between_convolutions(
        "c = Conv(a, w, h) m = Mul(c, g) b = Add(m, a)",
        "conv",
        w=(32, 32, 1, 1),
        h=(32,),
        g=np.full((32, 1, 1), 1e-6, np.float32),
    ),
    "heads of 36": attention(4, 4, 36, "attention map conv"),
    "heads of 200": attention(2, 2, 200, "attention conv"),
    "grouped queries": attention(6, 2, 32, "attention conv"),
    "dense block": between_convolutions(
        """c1 = Conv(a, w1) j1 = Concat<axis = 1>(a, c1) m1 = Mul(j1, g1) r1 = Relu(m1)
           c2 = Conv(r1, w2) j2 = Concat<axis = 1>(a, c1, c2) m2 = Mul(j2, g2) r2 = Relu(m2)
           c3 = Conv(r2, w3) j3 = Concat<axis = 1>(a, c1, c2, c3) b = Relu(j3)""",
        "conv map conv map conv map",
        (32, 56),
        **{f"w{i + 1}": (8, 32 + 8 * i, 1, 1) for i in range(3)},
        **{f"g{i}": (32 + 8 * i, 1, 1) for i in (1, 2)},
    ),
    "transposed convolution": between_convolutions(
        "t = ConvTranspose<strides = [2, 2]>(a, w, h) b = Relu(t)", "conv map", w=(32, 32, 2, 2), h=(32,)
    ),
    "cropped transposed convolution": between_convolutions(
        "t = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(a, w, h) b = Relu(t)",
        "conv map",
        w=(32, 32, 4, 4),
        h=(32,),
    ),
    "3-D convolution": between_convolutions(
        "b = Conv<pads = [1, 1, 1, 1, 1, 1], strides = [2, 1, 1]>(a, w)",
        "map conv",
        size=(5, 6, 7),
        w=(32, 32, 3, 3, 3),
    ),
    "temporal convolution": between_convolutions(
        "b = Conv<pads = [1, 0, 0, 1, 0, 0]>(a, w)", "conv", size=(5, 6, 7), w=(32, 32, 3, 1, 1)
    ),
    "bilinear resize": between_convolutions(
        'b = Resize<mode = "linear">(a, "", scales)', "map map", scales=np.float32([1, 1, 2, 2])
    ),
    "reflect padding": between_convolutions(
        'b = Pad<mode = "reflect">(a, pads)', "map", pads=np.array([0, 0, 1, 2, 0, 0, 3, 1])
    ),
    "norm and reflect padding": between_convolutions(
        'n = InstanceNormalization(a, g, h) r = Relu(n) b = Pad<mode = "reflect">(r, pads)',
        "reduce32 " * 3 + "map",
        size=LARGE,
        g=(32,),
        h=(32,),
        pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    ),
    "roll": between_convolutions(
        """top = Slice(a, zero, cut, down) rest = Slice(a, cut, end, down) r = Concat<axis = 2>(rest, top)
           left = Slice(r, zero, cut, across) right = Slice(r, cut, end, across) b = Concat<axis = 3>(right, left)""",
        "map",
        fixed=True,
        **{name: np.array([i]) for name, i in {"zero": 0, "cut": 5, "end": 99, "down": 2, "across": 3}.items()},
    ),
    "rotary embedding": between_convolutions(
        """low, high = Split<axis = 1>(a) minus = Neg(high) turned = Concat<axis = 1>(minus, low)
           s = Mul(turned, sines) c = Mul(a, cosines) b = Add(c, s)""",
        "map",
        size=(50,),
        sines=(32, 1),
        cosines=(32, 1),
    ),
    "gathered bias": Layer(
        """q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) kt = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, kt)
           all = MatMul(k, positions) size = Shape(s) places = Expand(distances, size)
           g = GatherElements<axis = 2>(all, places) bias = Transpose<perm = [0, 2, 1]>(g)
           biased = Add(s, bias) p = Softmax(biased) y = MatMul(p, v)""",
        (24, 16),
        (),
        "conv attention",
        dict.fromkeys(("wq", "wk", "wv"), (16, 16))
        | {"positions": (16, 48), "distances": np.arange(24)[None, :, None] - np.arange(24) + 24},
    ),
    "Gram matrix": Layer(
        """a = Conv(x, w) r = Reshape(a, rows) t = Transpose<perm = [0, 2, 1]>(r) y = MatMul(r, t)""",
        (8, 48, 64),
        (1, 2),
        "matmul reduce32",
        {"w": (24, 8, 1, 1), "rows": np.array([0, 24, -1])},
    ),
    "dense layer on a whole map": Layer(
        "a = Conv(x, w) r = Relu(a) f = Flatten(r) y = Gemm<transB = 1>(f, dense)",
        (8, 16, 20),
        (),
        "map grouped reduce32",
        {"w": (32, 8, 1, 1), "dense": (10, 32 * 16 * 20)},
    ),
    "clipped LSTM": Layer(
        """t = Transpose<perm = [1, 0, 2]>(x)
           all = LSTM<hidden_size = 96, direction = "bidirectional", clip = 3.0>(t, w, r)
           y = Transpose<perm = [2, 0, 1, 3]>(all)""",
        (4, 16),
        (),
        "map conv map map32 map32 map " + "grouped map32 map " * 2 + "grouped map map32 map32",
        {"w": random_array(2, 384, 16) / 4, "r": random_array(2, 384, 96, seed=1) / 10},
    ),
    "large average pool": between_convolutions(
        "b = AveragePool<kernel_shape = [7, 5], pads = [3, 2, 3, 1]>(a)", "reduce32 reduce"
    ),
    "average pool": between_convolutions(
        "p = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a) b = Sub(p, a)", "reduce"
    ),
}


def kinds_of_kernels(plan):
    """The first word of each, with "32" if it multiplies in FP32 or is no product and stores 32 bits."""
    lines = re.findall(r"^kernel \d+: (\w+) .*, (fp\d+|float\d+), of", plan, re.MULTILINE)
    return [kind + "32" * precision.endswith("32") for kind, precision in lines]


def explained_for_h100(model, folder, precision="fp16", *more_flags):
    onnx.save(model, folder / "m.onnx")
    flags = "--plan", "--json", "--precision", precision, "--target", "sm_90", *more_flags
    return json.loads(run_command("inspect", folder / "m.onnx", *flags).stdout)


@pytest.mark.parametrize("name", [name for name, layer in LAYERS.items() if layer.free])
def test_free_sizes_stay_free_for_an_h100(name, tmp_path):
    input_buffer = explained_for_h100(LAYERS[name].model(free=True), tmp_path)["plan"].splitlines()[0]
    assert all(f"n{axis}" in input_buffer for axis in LAYERS[name].free)


@pytest.mark.parametrize("name", LAYERS)
def test_the_plan_for_an_h100(name, tmp_path):
    explained = explained_for_h100(LAYERS[name].model(), tmp_path)
    kinds = kinds_of_kernels(explained["plan"])
    expected = LAYERS[name].plan.split()
    assert kinds[kinds.index("conv") + 1 :] == expected, explained["plan"]
    paths = {"conv": ("wgmma", "squeeze"), "grouped": ("small groups", "mma", "tiled wgmma"), "depthwise": "depthwise"}
    for variant in explained["variants"]:
        assert variant["name"].startswith(paths.get(kinds[variant["first"]], ""))


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize(("heads", "shared_heads", "width"), [(6, 2, 64), (2, 2, 30), (1, 1, 256)])
def test_attention_of_32_bits_stores_no_scores(precision, heads, shared_heads, width, tmp_path):
    model = attention(heads, shared_heads, width, "").model(free=True)
    plan = explained_for_h100(model, tmp_path, precision)["plan"]
    assert len(re.findall(rf"^kernel \d+: attention .*, {precision}, of", plan, re.MULTILINE)) == 1
    assert not re.search(r"^kernel \d+: (matmul|reduce)", plan, re.MULTILINE), plan


@pytest.mark.parametrize("name", ["instance norm", "Gram matrix"])
def test_a_picture_of_any_size_is_read_once_for_its_sums(name, tmp_path):
    kinds = kinds_of_kernels(explained_for_h100(LAYERS[name].model(free=True), tmp_path)["plan"])
    assert [kind for kind in kinds if kind.startswith("reduce")] == [
        kind for kind in LAYERS[name].plan.split() if kind.startswith("reduce")
    ]


def test_relative_positions_need_one_index_for_each_distance(tmp_path):
    plan = explained_for_h100(LAYERS["gathered bias"].model(), tmp_path)["plan"]
    assert "int64" not in "".join(line for line in plan.splitlines() if line.startswith("buffer"))


@pytest.mark.parametrize(("precision", "declined"), [("fp16", []), ("tf32", ["wgmma"])])
def test_two_computed_matrices_take_wgmma_in_16_bits(precision, declined, tmp_path):
    explained = explained_for_h100(LAYERS["Gram matrix"].model(), tmp_path, precision)
    assert [each["path"] for each in explained["declined"]] == declined
    assert any(variant["name"].startswith("tiled wgmma") for variant in explained["variants"]) == (not declined)


def test_a_lone_token_is_normalized_by_the_team_that_any_length_has(tmp_path):
    def teams(length):
        text = f"g (int64[batch,{length}] x) => (y) {{ e = Gather(table, x) y = LayerNormalization(e, g) }}"
        model = parse_model(text, table=random_array(50, 64), g=random_array(64, seed=1))
        sources = [each["source"] for each in explained_for_h100(model, tmp_path, "fp32")["variants"]]
        return {re.search(r"members = \d+;\s.*spacing = \d+", text)[0] for text in sources if "join_team" in text}

    assert teams(1) == teams("n") == {"members = 8;\nconstexpr int spacing = 1"}  # Two packs of four floats each.


@pytest.mark.parametrize(("width", "is_causal"), [(64, 0), (30, 1), (256, 1)])
def test_attention_in_fp32_is_as_accurate_as_numpys(width, is_causal, device):
    """Values of one sign show a bias in the sums, and sharp scores any error in them."""
    shape = 2, 2, 700, width
    q, k, v = 3 * random_array(*shape), random_array(*shape, seed=1), random_array(*shape, seed=2) + 3
    inputs = ", ".join(f"float[batch,2,700,{width}] {name}" for name in "qkv")
    model = parse_model(f"g ({inputs}) => (y) {{ y = Attention<is_causal = {is_causal}>(q, k, v) }}", 23)

    def attend(real):
        scores = real(q) @ real(k).swapaxes(2, 3) / real(width**0.5)
        weights = np.exp(scores - scores.max()) * (np.tri(700, dtype=real) if is_causal else 1)
        return weights / weights.sum(3, keepdims=True) @ real(v)

    y = anybatch.build(model, device=device).run({"q": q, "k": k, "v": v})["y"]
    exact = attend(np.float64)
    assert relative_error(y, exact) < 3 * relative_error(attend(np.float32), exact)


def encoder():
    text = """g (float[batch,70,64] x) => (y) {
        n = LayerNormalization(x, g) q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv)
        a = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v) o = MatMul(a, wo) r = Add(o, x)
        m = LayerNormalization(r, g) u = MatMul(m, wu) h = Gelu(u) d = MatMul(h, wd) y = Add(d, m) }"""
    weights = {f"w{name}": random_array(64, 64, seed=i) / 8 for i, name in enumerate("qkvoud")}
    return parse_model(text, 23, g=random_array(64), **weights)


@pytest.mark.parametrize(("precision", "encodes"), [("int8", ""), ("fp8", "map ")])
def test_an_encoder_in_8_bits_quantizes_in_the_kernel_before(precision, encodes, tmp_path):
    """FP8 is too coarse for a shortcut, so a norm that feeds one is stored in FP16 and rounded apart."""
    np.save(tmp_path / "x.npy", random_array(4, 70, 64))
    flags = "--calib", tmp_path / "x.npy", "--min-similarity", "0", "--device", "cpu"
    explained = explained_for_h100(encoder(), tmp_path, precision, *flags)
    kernels = re.findall(r"^kernel \d+: (\w+) .*, (\w+), of", explained["plan"], re.MULTILINE)
    assert [kind for kind, _ in kernels] == f"reduce conv attention conv reduce {encodes}conv conv".split()
    assert {used for kind, used in kernels if kind == "conv"} == {precision}
    assert "float32" not in {used for _, used in kernels}
    instruction = "e4m3.e4m3" if precision == "fp8" else "8.s8"
    assert all(instruction in each["source"] for each in explained["variants"] if kernels[each["first"]][0] == "conv")


@pytest.mark.usefixtures("either_passes")
@pytest.mark.filterwarnings("ignore:.* is imitated")
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.04), ("fp8", 0.08)])
def test_an_encoder_in_8_bits_is_near_onnx_runtime(precision, tolerance, device):
    x = random_array(32, 70, 64)
    engine = anybatch.build(encoder(), device=device, precision=precision, calib=x, min_similarity=0)
    assert relative_error(engine.run(x)["y"], ort_per_sample(encoder(), x)["y"]) < tolerance
    assert_batch_rule(engine, x, batches=(3,))


@pytest.mark.parametrize(("length", "is_causal", "count"), [(300, 1, 1), ("n", 1, 1), (100, 1, 0), (300, 0, 0)])
def test_layers_share_one_look_at_a_long_mask(length, is_causal, count, tmp_path):
    def layer(x, y):
        settings = f"q_num_heads = 2, kv_num_heads = 2, is_causal = {is_causal}"
        return f"{x}q = MatMul({x}, w) {y} = Attention<{settings}>({x}q, {x}q, {x}q)"

    text = f"g (float[batch,{length},64] x) => (y) {{ {layer('x', 'a')} {layer('a', 'y')} }}"
    explained = explained_for_h100(parse_model(text, 23, w=random_array(64, 64)), tmp_path)
    assert len(re.findall(r"^kernel \d+: reduce .*, uint8", explained["plan"], re.MULTILINE)) == count
    assert any(variant["name"].startswith("attention wgmma") for variant in explained["variants"])


@pytest.mark.parametrize(("width", "lines"), [(56, {"3"}), (600, {"1"})])
def test_a_wide_image_has_a_halo_along_its_lines(width, lines, tmp_path):
    text = f"g (float[batch,32,9,{width}] x) => (y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, w) }}"
    explained = explained_for_h100(parse_model(text, w=random_array(32, 32, 3, 3)), tmp_path)
    assert set(re.findall(r"halo (\d)", " ".join(variant["name"] for variant in explained["variants"]))) == lines


def test_weights_of_4_bits_stay_codes_on_an_h100(tmp_path):
    text = """g (float[batch,64] x) => (y) {
        y = com.microsoft.MatMulNBits<K = 64, N = 8, bits = 4, block_size = 32>(x, w, s)
    }"""
    model = parse_model(text, w=np.arange(256, dtype=np.uint8).reshape(8, 2, 16), s=random_array(16))
    model.opset_import.add(domain="com.microsoft", version=1)
    explained = explained_for_h100(model, tmp_path)
    products = [variant for variant in explained["variants"] if variant["name"] != "map"]
    assert all("coded_weights.cuh" in variant["source"] for variant in products)
    assert any(variant["name"].endswith("from codes") for variant in products)
    assert [each["path"] for each in explained["declined"]] == ["TMA"]
    assert any(variant["name"].startswith("tiled wgmma") for variant in products)


@pytest.mark.usefixtures("either_passes")
@pytest.mark.parametrize(
    ("name", "precision", "free"),
    [(name, "fp32", False) for name in LAYERS] + [(name, "fp16", bool(layer.free)) for name, layer in LAYERS.items()],
)
def test_the_results_are_onnx_runtimes(name, precision, free, device):
    layer = LAYERS[name]
    model = layer.model(free=free)
    engine = anybatch.build(model, device=device, precision=precision)
    for growth in (0, 3) if free else (0,):
        x = random_array(3, *(size + growth * (i in layer.free) for i, size in enumerate(layer.shape))) + 0.5
        error = relative_error(engine.run(x)["y"], ort_per_sample(model, x)["y"])
        assert error < (1e-5 if precision == "fp32" else 1e-2)
    assert_batch_rule(engine, x, batches=(3,))
    assert device != "cpu" or engine.report["plans_compiled"] == 1


@pytest.mark.usefixtures("either_passes")
@pytest.mark.parametrize("spike", [0, 3000])
@pytest.mark.parametrize(("declared", "height", "width"), [("80,80", 80, 80), ("79,83", 79, 83), ("h,w", 79, 83)])
def test_a_long_norm_keeps_its_digits_beside_a_large_mean(spike, declared, height, width, device):
    model = parse_model(
        f"""g (float[batch,{declared},8] x) => (y) {{
            t = Transpose<perm = [0, 3, 1, 2]>(x) y = InstanceNormalization(t, ones, zeros)
        }}""",
        ones=np.ones(8, np.float32),
        zeros=np.zeros(8, np.float32),
    )
    x = random_array(2, height, width, 8) + 1000
    x[:, 0, 0] += spike
    exact = np.float64(x).transpose(0, 3, 1, 2)
    exact = (exact - exact.mean((2, 3), keepdims=True)) / np.sqrt(exact.var((2, 3), keepdims=True) + 1e-5)
    assert relative_error(anybatch.build(model, device=device).run(x)["y"], exact) < 2e-4


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_nan_of_the_input_stays_in_its_group(precision, device):
    model = parse_model("g (float[batch,32,4,4] x) => (y) { y = Conv<group = 8>(x, w) }", w=random_array(32, 4, 3, 3))
    x = random_array(1, 32, 4, 4)
    x[0, 5, 1, 1] = np.nan
    y = anybatch.build(model, device=device, precision=precision).run(x)["y"]
    assert np.isnan(y).any(axis=(0, 2, 3)).nonzero()[0].tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(("stride", "size", "crop", "extra"), [(2, 3, 1, 1), (4, 8, 2, 0), (3, 9, 3, 0), (4, 6, 1, 0)])
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolutions_crop_any_part_of_a_stride(stride, size, crop, extra, groups):
    settings = {"strides": [stride, 2], "pads": [crop, 1, crop, 1], "output_padding": [extra, 0], "group": groups}
    model = one_node("ConvTranspose", random_array(2, 4, 5, 3), random_array(4, 3, size, 4, seed=1), **settings)
    assert_matches_ort(*model, "cpu")


@pytest.mark.parametrize("length", [255, 262, 400, 1031, 1200, 4096, 4106, 20000, 2**17])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 1), (2, 1, 0)])
def test_long_fourier_transforms_are_numpys(length, parts, inverse, onesided):
    x = random_array(2, length - 5, parts)
    signal = x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0]
    expected = (np.fft.ifft if inverse else np.fft.rfft)(signal, length)
    got = run_once(*one_node("DFT", x, np.int64(length), inverse=inverse, onesided=onesided))
    assert relative_error(got[0], np.stack([expected.real, expected.imag], -1)) < 1e-5


@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [("GRU", 3, {}), ("LSTM", 4, {"clip": 2.0}), ("RNN", 1, {"activations": ["Tanh", "Sigmoid"]})],
)
def test_long_recurrences_of_unusual_cells(op, gates, settings):
    weights = [random_array(2, gates * 20, size, seed=size) / 8 for size in (6, 20)]
    operands = random_array(520, 3, 6), *weights, random_array(2, gates * 40), np.int32([520, 1, 300])
    model = one_node(op, *operands, varying=(0, 4), outputs=2, hidden_size=20, direction="bidirectional", **settings)
    assert_matches_ort(*model, "cpu")


@pytest.mark.parametrize(("shape", "axis"), [((1, 300_001, 3), 1), ((1, 3, 70_001), 2)])
def test_a_reduction_in_stages_takes_every_term(shape, axis, device):
    x = np.round(4 * random_array(*shape)) - 30  # Whole numbers, whose sum is exact in any order.
    for op, expected in {"ReduceSum": x.sum(axis, np.float64), "ReduceMax": x.max(axis)}.items():
        got = run_once(*one_node(op, x, np.array([axis]), keepdims=0), device)
        assert_same(got, [np.float32(expected)], tolerance=0)
