"""Writes small TFLite models, and runs models in TFLite-Micro."""

import flatbuffers
import numpy as np
import pytest


def _schema():
    return pytest.importorskip("tflite_micro.tensorflow.lite.micro.python.schema_py_generated")


class TfliteModel:
    """Tensors are numbers. With `dtype` float32, every scale that is given is ignored."""

    def __init__(self, dtype, seed=0):
        self.schema, self.dtype = _schema(), np.dtype(dtype)
        self.rng = np.random.default_rng(seed)
        self.model, self.graph = self.schema.ModelT(), self.schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [self.schema.BufferT()], []
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.is_float = self.dtype.kind == "f"

    def tensor(self, shape, dtype, scale=None, zero=0, axis=0):
        tensor = self.schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(self.schema.TensorType, np.dtype(dtype).name.upper())
        if scale is not None and np.dtype(dtype).kind != "f":
            tensor.quantization = self.schema.QuantizationParametersT()
            tensor.quantization.scale = np.float32(scale).reshape(-1)
            tensor.quantization.zeroPoint = np.full(np.size(scale), zero, np.int64)
            tensor.quantization.quantizedDimension = axis
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def grid(self, reach=3.0):
        """A random scale and zero point for values up to about `reach`."""
        if self.dtype == np.int16:
            return reach * self.rng.uniform(0.7, 1.4) / 2**15, 0
        return reach * self.rng.uniform(0.7, 1.4) / 128, int(self.rng.integers(-50, 50))

    def grid_of(self, tensor):
        found = self.graph.tensors[tensor].quantization
        return (found.scale[0], found.zeroPoint[0]) if found else (1.0, 0)

    def input(self, shape, dtype=None):
        self.graph.inputs.append(self.tensor(shape, dtype or self.dtype, *self.grid()))
        return self.graph.inputs[-1]

    def constant(self, array, *quantization):
        index, buffer = self.tensor(array.shape, array.dtype, *quantization), self.schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def ints(self, value):
        return self.constant(np.array(value, np.int32))

    def random(self, shape, reach=1.0):
        if self.is_float:
            return self.constant(np.float32(self.rng.uniform(-reach, reach, shape)))
        limits = np.iinfo(self.dtype)
        return self.constant(
            self.rng.integers(limits.min, limits.max, shape, self.dtype), *self.grid(reach)
        )

    def parameters(self, x, shape, axis=0, per_channel=True):
        """Weights and a bias for a layer that reads `x`."""
        filters, reach = shape[axis], (np.prod(shape) / shape[axis]) ** -0.5
        if self.is_float:
            return self.random(shape, reach), self.random((filters,))
        scale = np.float32(reach / 127 * self.rng.uniform(0.5, 1.5, filters if per_channel else 1))
        weights = self.constant(self.rng.integers(-127, 128, shape, np.int8), scale, 0, axis)
        step = scale * self.grid_of(x)[0]
        bias = self.rng.uniform(-1, 1, filters) / step
        return weights, self.constant(bias.astype(f"i{4 * self.dtype.itemsize}"), step)

    def op(self, kind, inputs, shape, options=None, grid=None, dtype=None, **fields):
        """Add an operator. `shape` is a list if it has several results."""
        code, operator = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = getattr(self.schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex, operator.inputs = len(self.model.operatorCodes), list(inputs)
        grid, shapes = grid or self.grid(), shape if isinstance(shape, list) else [shape]
        operator.outputs = [self.tensor(s, dtype or self.dtype, *grid) for s in shapes]
        if options:
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(self.schema, f"{options}OptionsT")()
            for name, value in fields.items():
                assert hasattr(operator.builtinOptions, name)
                setattr(operator.builtinOptions, name, value)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = operator.outputs
        return operator.outputs[0]

    def move(self, kind, inputs, shape, options=None, source=0, **fields):
        """An operator whose result keeps the scale of an operand."""
        return self.op(kind, inputs, shape, options, self.grid_of(inputs[source]), **fields)

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def micro_outputs(path, inputs, count=1):
    """TFLite-Micro's first `count` outputs as it stores them, for a batch of each stored input."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=1 << 22)
    results = []
    for sample in zip(*inputs, strict=True):
        for index, x in enumerate(sample):
            shape = interpreter.get_input_details(index)["shape"]
            interpreter.set_input(np.ascontiguousarray(x).reshape(shape), index)
        interpreter.invoke()
        results.append([interpreter.get_output(index).copy() for index in range(count)])
    return [np.stack(batch) for batch in zip(*results, strict=True)]


def litert_outputs(path, *calls, delegate=False):
    """LiteRT's last outputs, from its own kernels or XNNPACK's. A call is an array per input."""
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    kinds = runtime.OpResolverType
    kernels = kinds.AUTO if delegate else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = runtime.Interpreter(str(path), experimental_op_resolver_type=kernels)
    details = interpreter.get_input_details()
    for entry, x in zip(details, calls[0], strict=True):
        interpreter.resize_tensor_input(entry["index"], x.shape)
    interpreter.allocate_tensors()
    for inputs in calls:
        for entry, x in zip(details, inputs, strict=True):
            interpreter.set_tensor(entry["index"], x)
        interpreter.invoke()
    return [interpreter.get_tensor(entry["index"]) for entry in interpreter.get_output_details()]
