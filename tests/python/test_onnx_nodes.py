"""ONNX's own node tests, through anybatch.backend."""

import os
import re
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import anybatch
from anybatch import backend
from onnx_helpers import rows_of

PLAIN_TYPES = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    for name in ("bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")
}
NARROW_TYPES = {code for code in onnx.TensorProto.DataType.values() if code > onnx.TensorProto.BFLOAT16}
RANDOM_OR_TRAINING = re.compile("bernoulli|training_dropout(?!_zero)|adagrad|adam|momentum")

# Releases of onnx before 1.24 expect results here that it has since corrected.
CORRECTED = re.compile(
    "attention.*qk_matmul_(bias|softcap)|maxunpool_export_with_output|qlinearmatmul_.D_int8|downsample_scales.*corners"
)
IS_OLD_RELEASE = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)

# These expect what their own graph does not give: rounding noise where the exact result is 0, or the more exact result
# of a node that the graph spells out. They never count as passed, and must agree with an outside judge of the graph.
DISPUTED = {
    "logsoftmax_small_log_probability.*expanded": lambda model, inputs: ReferenceEvaluator(model).run(None, inputs),
    "attention_4d_causal_fp16_expanded": lambda _, inputs: [causal_attention(*inputs.values())],
    "test_dft_inverse(_opset19)?$": lambda _, inputs: [inverse_dft(inputs["x"])],
    # ONNX leaves a float out of range undefined. These expect what ml_dtypes gives: 0, or in 0.5 a wrapped value.
    "test_cast(like)?_FLOAT(16)?_to_U?INT[24]": lambda model, inputs: [zero_outside_range(model, inputs["input"])],
}


def zero_outside_range(model, x):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.output[0].type.tensor_type.elem_type)
    return np.where((x >= ml_dtypes.iinfo(dtype).min) & (x <= ml_dtypes.iinfo(dtype).max), x, 0).astype(dtype)


def causal_attention(queries, keys, values):
    scores = np.float64(queries) @ keys.swapaxes(-1, -2) / np.sqrt(keys.shape[-1])
    weights = np.tril(np.exp(scores))
    return np.float16(weights / weights.sum(-1, keepdims=True) @ values)


def inverse_dft(x):
    exact = np.fft.ifft(np.float64(x[..., 0]) + 1j * np.float64(x[..., 1]), axis=1)
    return np.float32(np.stack([exact.real, exact.imag], -1))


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
            v.type.tensor_type.elem_type in PLAIN_TYPES | NARROW_TYPES
            for v in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


@pytest.fixture
def cases(all_cases, device, request):
    """On a GPU each case compiles kernels, so only --full runs them all."""
    return all_cases if device == "cpu" or request.config.getoption("full") else all_cases[::20]


def check(case, got, expected):
    for mine, theirs in zip(got, map(as_array, expected), strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        if onnx.helper.np_dtype_to_tensor_dtype(theirs.dtype) in NARROW_TYPES:
            np.testing.assert_array_equal(mine.astype(np.float32), theirs.astype(np.float32))
        elif theirs.dtype.kind == "f":
            np.testing.assert_allclose(mine, theirs, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(mine, theirs)


def passes(case, got, inputs, expected):
    """False for a disputed case whose result is the judge's."""
    try:
        check(case, got, expected)
    except AssertionError:
        judges = [judge for pattern, judge in DISPUTED.items() if re.search(pattern, case.name)]
        if not judges:
            raise
        named = {info.name: as_array(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
        check(case, got, judges[0](case.model, named))
        return False
    return True


def count_passes(cases, run):
    """Fails on a wrong result, and on a refusal that names no operator of the model."""

    def outcome(case):
        try:
            return "passed" if run(case) else "disputed"
        except anybatch.Error as error:
            is_named = any(node.op_type in error.message for node in case.model.graph.node)
            return "refused" if error.kind == "unsupported" and is_named else f"{case.name}: {error}"
        except AssertionError as error:
            return f"{case.name}: {' '.join(str(error).split())[:300]}"

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # A GPU's kernels take long to compile.
        counts = Counter(pool.map(outcome, cases))
    print(f"of {len(cases)}: {dict(counts)}")
    assert not set(counts) - {"passed", "disputed", "refused"}
    return counts["passed"]


def test_node_tests_pass_or_are_refused_by_name(cases, device):
    def run(case):
        prepared = backend.prepare(case.model, device.upper())
        verdicts = [passes(case, prepared.run([as_array(x) for x in xs]), xs, ys) for xs, ys in case.data_sets]
        return all(verdicts)

    assert count_passes(cases, run) >= 0.95 * len(cases)


def test_no_narrow_type_is_refused_in_quantizing(cases, device):
    chosen = [case for case in cases if re.search("test_(de)?quantizelinear(?!.*expanded)", case.name)]
    for case in chosen:
        inputs, expected = case.data_sets[0]
        check(case, backend.prepare(case.model, device.upper()).run([as_array(x) for x in inputs]), expected)


def varied(x, sample):
    """Only the first input varies, because the later ones are often indices, sizes or axes."""
    moved = np.roll(x, sample)
    return np.asarray(moved * x.dtype.type(1 - sample / 8)) if x.dtype.kind == "f" else moved


def test_node_tests_keep_the_batch_rule(cases, device):
    cases = [
        case for case in cases if all(y.type.tensor_type.elem_type in PLAIN_TYPES for y in case.model.graph.output)
    ]

    def run(case):
        if not case.model.graph.input:
            return True
        engine = anybatch.build(case.model, device=device, batch_axis="new")
        (first, *others), expected = case.data_sets[0]
        names = [info.name for info in engine.inputs]
        samples = [[varied(as_array(first), sample), *map(as_array, others)] for sample in range(3)]

        def rows(samples):
            outputs = engine.run(dict(zip(names, map(np.stack, zip(*samples, strict=True)), strict=True)))
            return list(zip(*(rows_of(outputs, output.name) for output in case.model.graph.output), strict=True))

        together = rows(samples)
        for sample, row in zip(samples, together, strict=True):
            assert [(y.shape, y.tobytes()) for y in row] == [(y.shape, y.tobytes()) for y in rows([sample])[0]]
        return passes(case, together[0], samples[0], expected)

    assert count_passes(cases, run) >= 0.95 * len(cases)


def test_backend_runs_a_node_and_names_its_outputs():
    node = onnx.helper.make_node("TopK", ["x", "k"], ["values", "places"])
    outputs = backend.run_node(node, [np.float32([[1, 9, 4]]), np.int64([2])])
    assert outputs["values"].tolist() == [[9, 4]]
    assert outputs[1].tolist() == [[1, 2]]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
