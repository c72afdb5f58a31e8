"""`anybatch inspect --plan`, which needs no GPU."""

import json

import onnx
import pytest

from helpers import parse_model, random_array, run_command

pytestmark = pytest.mark.usefixtures("in_folder_with_classifier")


def explained(*flags):
    return json.loads(run_command("inspect", "m.onnx", "--plan", "--json", *flags).stdout)


def test_each_pass_shows_what_it_leaves():
    passes = {each["name"]: each["text"] for each in explained("--precision", "int8", "--calib", "x.npy")["passes"]}
    assert list(passes)[:2] == ["lower", "recognition"]
    assert [text.count("= conv") for text in passes.values()][:7] == [2] * 7
    assert "float32 [1, 16, 1, 1]" in next(line for line in passes["lower"].splitlines() if "= reduce" in line)
    assert "float32 [1, 1, 1, 16]" in next(line for line in passes["layouts"].splitlines() if "= reduce" in line)
    assert "saturate" in passes["quantize"]
    assert "saturate" not in passes["fold_into_convs"]


@pytest.mark.parametrize(
    ("target", "kernel", "header"),
    [
        ("sm_90", "wgmma", "wgmma_conv.cuh"),
        ("sm_86", "mma", "tiled_product.cuh"),
        ("sm_72", "mma", "tiled_product.cuh"),
    ],
)
def test_a_target_gives_its_own_kernels(target, kernel, header):
    flags = "--precision", "fp16", "--target", target
    plan = explained(*flags)
    kernels = [line for line in plan["plan"].splitlines() if line.startswith("kernel")]
    assert {each["first"] for each in plan["variants"]} == set(range(len(kernels)))
    products = [each for each in plan["variants"] if "conv" in kernels[each["first"]]]
    assert products
    assert all(each["name"].startswith(kernel) and header in each["source"] for each in products)
    assert header in run_command("inspect", "m.onnx", "--plan", *flags).stdout


def test_the_cpus_plan_has_no_sources_and_keeps_fp16_in_floats():
    plan = explained("--precision", "fp16", "--device", "cpu")
    assert not plan["variants"]
    assert "x float16" not in plan["plan"]
    assert "x float16" in explained("--precision", "fp16", "--target", "sm_80")["plan"]


def test_free_sizes_follow_shapes_and_later_stages_are_named():
    onnx.save(parse_model("g (float[1,N] x) => (int64[2,M] y) { r = Relu(x) y = NonZero(r) }"), "m.onnx")
    plan = explained("--shapes", "x:1x37")
    assert "N x float32" in plan["plan"]
    assert not plan["has_later_stages"]
    assert explained("--shapes", "x:1x370000")["has_later_stages"]  # Too many rows for a CPU to carry if all are dead.
    assert not explained("--shapes", "x:1x370000", "--target", "sm_90")["has_later_stages"]


def test_a_target_that_is_none_is_refused():
    assert "such as sm_90" in run_command("inspect", "m.onnx", "--plan", "--target", "hopper", status=2).stderr
    assert "it knows sm_70" in run_command("inspect", "m.onnx", "--plan", "--target", "sm_61", status=1).stderr
    assert "--plan" in run_command("inspect", "m.onnx", "--target", "sm_90", status=2).stderr


ATTENTION = """g (float[1,2,40,{0}] q, float[1,2,40,{0}] k, float[1,2,40,{0}] v) => (float[1,2,40,{0}] y) {{
  across = Transpose<perm = [0, 1, 3, 2]>(k)
  s = MatMul(q, across)
  weights = Softmax(s)
  ["mix"] y = MatMul(weights, v)
}}"""


@pytest.mark.parametrize(
    ("head", "precision", "target", "reason"),
    [
        (64, "fp16", "sm_80", None),
        (64, "fp16", "sm_75", "it needs Ampere or a later GPU"),
        (256, "tf32", "sm_80", None),
        (250, "fp32", "sm_86", None),
        (264, "fp16", "sm_80", "it takes heads of a fixed size up to 256"),
    ],
)
def test_an_attention_that_is_not_fused_says_why(head, precision, target, reason):
    onnx.save(parse_model(ATTENTION.format(head)), "m.onnx")
    declined = explained("--precision", precision, "--target", target)["declined"]
    expected = [("mix", "fused attention", reason)] if reason else []
    assert [(each["layer"], each["path"], each["reason"]) for each in declined] == expected


@pytest.mark.parametrize(
    ("attributes", "filters", "precision", "line"),
    [
        ("group = 1", (64, 128, 3, 3), "fp16", None),
        ("group = 128", (128, 1, 3, 3), "fp16", None),
        ("group = 1", (64, 128, 3, 3), "fp32", "not wgmma, since tensor cores have no fp32"),
        ("group = 2", (64, 64, 3, 3), "fp16", "not small groups, since a group's weights do not fit"),
        ("strides = [9, 9]", (64, 128, 3, 3), "fp16", "not TMA, since it takes strides up to 8"),
        ("group = 128", (128, 1, 17, 17), "fp16", "not depthwise, since a row of the window is too wide"),
    ],
)
def test_a_convolution_on_a_slow_path_says_why(attributes, filters, precision, line):
    text = f'g (float[1,128,20,20] x) => (float[1,k,p,q] y) {{ ["layer"] y = Conv<{attributes}>(x, w) }}'
    onnx.save(parse_model(text, w=random_array(*filters)), "m.onnx")
    shown = run_command("inspect", "m.onnx", "--plan", "--precision", precision, "--target", "sm_90").stdout
    assert f"of layer: {line}" in shown if line else "declined" not in shown
