"""Models of a few nodes, run once as ONNX defines them and judged by ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

import anybatch
from helpers import ort_session


def declare(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def make_model(nodes, inputs, constants, outputs, opset=21):
    """`inputs` and `constants` map names to arrays. The outputs are declared by name alone."""
    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, np.asarray(array)) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def one_node(op, *operands, varying=(0,), outputs=1, opset=21, **attributes):
    """A model and its inputs. The operands at `varying` are inputs, None is left out, and the rest are constants."""
    names = ["" if operand is None else f"in{i}" for i, operand in enumerate(operands)]
    inputs = {names[i]: np.asarray(operands[i]) for i in varying}
    constants = {name: array for name, array in zip(names, operands, strict=True) if name and name not in inputs}
    results = [f"out{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, name="tested", **attributes)
    return make_model([node], inputs, constants, results, opset), inputs


def run_once(model, inputs, device="cpu"):
    outputs = anybatch.build(model, device=device, batch_axis="none").run(inputs)
    return [outputs[output.name] for output in model.graph.output]


def assert_same(got, expected, tolerance=1e-5, note=""):
    """Floats may differ by `tolerance` of the tensor's largest value, and integers not at all."""
    for mine, theirs in zip(got, expected, strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape), note
        if mine.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance * scale, err_msg=note)
        else:
            np.testing.assert_array_equal(mine, theirs, err_msg=note)


def assert_matches_ort(model, inputs, device, tolerance=1e-5):
    expected = ort_session(model).run(None, inputs)
    assert_same(run_once(model, inputs, device), expected, tolerance, onnx.printer.to_text(model.graph)[-1500:])


def rows_of(outputs, name):
    """Each sample's own part of an output that is stacked on a new axis, without any padding."""
    if f"{name}.shape" not in outputs:
        return [np.asarray(row) for row in outputs[name]]
    shapes = outputs[f"{name}.shape"]
    return [np.asarray(row[tuple(map(slice, shape))]) for row, shape in zip(outputs[name], shapes, strict=True)]
