"""The standard `onnx.backend` interface, for tools and conformance tests that are written against it.

A model runs once, exactly as ONNX defines it: no input is read as a batch. This module needs the `onnx` package.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from anybatch._engine import Engine, build
from anybatch._messages import Error

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _PreparedModel(BackendRep):
    def __init__(self, engine: Engine, model: onnx.ModelProto) -> None:
        self._engine = engine
        codes = {output.name: output.type.tensor_type.elem_type for output in model.graph.output}
        # The engine gives the values of these types in wider ones.
        self._narrow_types = {
            name: onnx.helper.tensor_dtype_to_np_dtype(code)
            for name, code in codes.items()
            if code > onnx.TensorProto.BFLOAT16
        }

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes the inputs by name or in the model's order. The outputs can be indexed either way too."""
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self._engine.inputs]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise Error(f"got {len(values)} inputs, but the model takes {names}", "", "bad_input")
            inputs = dict(zip(names, values, strict=True))
        outputs = self._engine.run({name: np.asarray(value) for name, value in inputs.items()})
        outputs |= {name: outputs[name].astype(dtype) for name, dtype in self._narrow_types.items()}
        names = [info.name for info in self._engine.outputs]
        return namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class _Backend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> BackendRep:
        """`device` is "CPU", "CUDA" or "CUDA:N"."""
        return _PreparedModel(build(model, device=device.lower(), batch_axis="none"), model)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, at the opset `opset_version` or else the latest."""
        del outputs_info  # The types of the outputs follow from those of the inputs.
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        model = _model_of(node, arrays, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.float32(1)], device, opset_version=13)
        except Error as error:
            if error.kind not in ("device", "bad_option"):
                raise
            return False
        return True


def _model_of(node: onnx.NodeProto, arrays: Mapping[str, Any], opset: int) -> onnx.ModelProto:
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], node.op_type, inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device
