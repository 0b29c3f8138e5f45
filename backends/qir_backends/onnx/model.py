"""An ONNX model under construction, which knows nothing of the IR."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from qir.errors import UnsupportedError
from qir.ir import Array, Shape

_IR_VERSIONS = {18: 8, 20: 9, 21: 10}


class Model:
    """Tensors are known by name. An operand that is an array becomes an initializer."""

    def __init__(self, name: str, reserved: Iterable[str]) -> None:
        self.proto = onnx.ModelProto(producer_name="qir")
        self.proto.graph.name = name or "model"
        self.scope = ""  # what new names start with
        self._opsets = {"": min(_IR_VERSIONS)}
        self._taken = set(reserved)
        self._suffixes: Counter[str] = Counter()
        self._initializer_bytes = 0

    def emit(
        self, op_type: str, *operands: str | Array, domain: str = "", **attributes: Any
    ) -> str:
        """Add a node with one result, and give that result's name."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        result = self.fresh(f"{self.scope}/{op_type}")
        node = self.proto.graph.node.add(op_type=op_type, input=inputs, output=[result])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        if domain:
            node.domain, self._opsets[domain] = domain, 1
        return result

    def further_result(self) -> str:
        """Give the latest node one more result, and give its name."""
        node = self.proto.graph.node[-1]
        node.output.append(self.fresh(node.output[0]))
        return str(node.output[-1])

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        array = np.asarray(value, dtype)
        self._initializer_bytes += array.nbytes
        if self._initializer_bytes > onnx.checker.MAXIMUM_PROTOBUF:
            raise UnsupportedError("the model's constants pass 2 GB, the most that ONNX holds")
        name = self.fresh(f"{self.scope}/const")
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.proto.graph.initializer.add(
            name=name, dims=array.shape, data_type=kind, raw_data=array.tobytes()
        )
        return name

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, x: str, lo: Array, hi: Array) -> str:
        if lo.size == hi.size == 1:
            return self.emit("Clip", x, lo.reshape(()), hi.reshape(()))
        return self.emit("Min", self.emit("Max", x, lo), hi)

    def reshape(self, x: str, shape: Shape) -> str:
        """Give each sample of `x` another shape."""
        return self.emit("Reshape", x, ints(-1, *shape))

    def need_opset(self, version: int) -> None:
        self._opsets[""] = max(self._opsets[""], version)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def name_layer(self, result: str) -> None:
        """If the latest node gives `result`, name it after the scope, as its layer is named."""
        nodes = self.proto.graph.node
        if nodes and nodes[-1].output[0] == result and not nodes[-1].name:
            nodes[-1].name = self.scope

    def finish(
        self,
        inputs: Mapping[str, Shape],
        outputs: Mapping[str, tuple[str, Shape]],
        batch: int | str,
    ) -> onnx.ModelProto:
        """Declare float inputs, and as each output the tensor given."""
        graph = self.proto.graph
        computed = {node.output[0] for node in graph.node}
        renamed: dict[str, str] = {}
        for name, shape in inputs.items():
            graph.input.append(described(name, (batch, *shape)))
        for name, (tensor, shape) in outputs.items():
            if tensor not in computed or tensor in renamed:
                tensor = self.emit("Identity", tensor)
            renamed[tensor] = name = self.fresh(name) if name in inputs else name
            graph.output.append(described(name, (batch, *shape)))
        inner = [info for info in graph.value_info if info.name not in renamed]
        graph.ClearField("value_info")
        graph.value_info.extend(inner)
        for node in graph.node:
            node.name = node.name or node.output[0]
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        self.proto.opset_import.extend(helper.make_opsetid(*item) for item in self._opsets.items())
        self.proto.ir_version = _IR_VERSIONS[self._opsets[""]]
        return self.proto


def described(name: str, shape: tuple[int | str, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def ints(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


def f32(value: ArrayLike) -> Array:
    return np.asarray(value, np.float32)
