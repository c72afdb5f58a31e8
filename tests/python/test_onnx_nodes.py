"""ONNX's own node tests, through anybatch.backend."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import anybatch
from anybatch import backend
from onnx_helpers import rows_of

PLAIN_TYPES = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    for name in ("bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")
}
RANDOM_OR_TRAINING = re.compile("bernoulli|training|adagrad|adam|momentum")

# Releases of onnx before 1.24 expect results here that it has since corrected.
CORRECTED = re.compile(
    "attention.*qk_matmul_(bias|softcap)|maxunpool_export_with_output|qlinearmatmul_.D_int8|downsample_scales.*corners"
)
IS_OLD_RELEASE = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)

# These expect what the graph, computed in its own types, does not give. Each has the absolute error that it is held to.
UNREACHABLE = {
    # The spelled-out log(sum(exp)) rounds 1 + 3e-8 to 1, but the expected values are those of the unexpanded node.
    r"logsoftmax_small_log_probability_float(32|64)_.*expanded(_ver18)?$": 1e-7,
    r"logsoftmax_small_log_probability_float16_.*expanded(_ver18)?$": 1e-4,
    # Its expected values round each step of Softmax to float16, where anybatch rounds once.
    r"attention_4d_causal_fp16_expanded": 5e-4,
    # They expect the rounding noise of NumPy's FFT where the exact result is 0.
    r"test_dft_inverse(_opset19)?$": 1e-6,
}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.fixture(scope="module")
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if not RANDOM_OR_TRAINING.search(case.name)
        and not (IS_OLD_RELEASE and CORRECTED.search(case.name))
        and all(
            v.type.tensor_type.elem_type in PLAIN_TYPES for v in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


@pytest.fixture
def cases(all_cases, device, request):
    """On a GPU each case compiles kernels, so only --full runs them all."""
    return all_cases if device == "cpu" or request.config.getoption("full") else all_cases[::20]


def check(case, got, expected):
    atol = max([case.atol, *(error for pattern, error in UNREACHABLE.items() if re.search(pattern, case.name))])
    for mine, theirs in zip(got, map(as_array, expected), strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(mine, theirs, rtol=case.rtol, atol=atol)
        else:
            np.testing.assert_array_equal(mine, theirs)


def count_passes(cases, run):
    """Fails on any outcome but a pass or a refusal that names an operator of the model."""
    passed, faults = 0, []
    for case in cases:
        try:
            run(case)
            passed += 1
        except anybatch.Error as error:
            if error.kind != "unsupported" or not any(node.op_type in error.message for node in case.model.graph.node):
                faults.append(f"{case.name}: {error}")
        except AssertionError as error:
            faults.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    print(f"{passed} of {len(cases)} pass")
    assert not faults, "\n".join(faults)
    return passed


def test_node_tests_pass_or_are_refused_by_name(cases, device):
    def run(case):
        prepared = backend.prepare(case.model, device.upper())
        for inputs, expected in case.data_sets:
            check(case, prepared.run([as_array(x) for x in inputs]), expected)

    assert count_passes(cases, run) >= 0.95 * len(cases)


def varied(x, sample):
    """Only the first input varies, because the later ones are often indices, sizes or axes."""
    moved = np.roll(x, sample)
    return np.asarray(moved * x.dtype.type(1 - sample / 8)) if x.dtype.kind == "f" else moved


def test_node_tests_keep_the_batch_rule(cases, device):
    def run(case):
        if not case.model.graph.input:
            return
        engine = anybatch.build(case.model, device=device, batch_axis="new")
        (first, *others), expected = case.data_sets[0]
        names = [info.name for info in engine.inputs]
        samples = [[varied(as_array(first), sample), *map(as_array, others)] for sample in range(3)]

        def rows(samples):
            outputs = engine.run(dict(zip(names, map(np.stack, zip(*samples, strict=True)), strict=True)))
            return list(zip(*(rows_of(outputs, output.name) for output in case.model.graph.output), strict=True))

        together = rows(samples)
        check(case, together[0], expected)
        for sample, row in zip(samples, together, strict=True):
            assert [(y.shape, y.tobytes()) for y in row] == [(y.shape, y.tobytes()) for y in rows([sample])[0]]

    assert count_passes(cases, run) >= 0.95 * len(cases)


def test_backend_runs_a_node_and_names_its_outputs():
    node = onnx.helper.make_node("TopK", ["x", "k"], ["values", "places"])
    outputs = backend.run_node(node, [np.float32([[1, 9, 4]]), np.int64([2])])
    assert outputs["values"].tolist() == [[9, 4]]
    assert outputs[1].tolist() == [[1, 2]]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
