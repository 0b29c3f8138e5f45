"""Write small ONNX models in a few lines, and run them in onnxruntime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import qir
from qir.ops import Transpose

QONNX = "qonnx.custom_op.general"


class Model:
    """`m.Relu(x)` adds a node and returns its output's name. Operands that are no names become
    initializers: integers int64, and Python floats float32."""

    def __init__(self, opset=19, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, *shape, name="x", dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def constant(self, value, name=None):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = name or f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, op):
        def add(*operands, outputs=1, name=None, domain=None, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
            results = [f"v{len(self.nodes)}" + f".{i}" * bool(i) for i in range(outputs)]
            node = helper.make_node(op, inputs, results, name, domain=domain, **attributes)
            self.nodes.append(node)
            return results[0] if outputs == 1 else results

        return add

    def proto(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid(domain, 1) for domain in domains]
        opsets.insert(0, helper.make_opsetid("", self.opset))
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def save(self, folder, *outputs):
        onnx.save(self.proto(*outputs), folder / "model.onnx")
        return folder / "model.onnx"


def onnxruntime_outputs(path, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def checked_import(path, x, tolerance=1e-4, **options):
    """The graph of a one-input model, after checking it against onnxruntime on `x`."""
    graph = qir.load(path, **options)
    name = graph.inputs[0].name
    results = qir.build(graph).run({name: x.astype(np.float32)}).values()
    for result, expected in zip(results, onnxruntime_outputs(path, {name: x}), strict=True):
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
    return graph


def letters(graph):
    return "".join(node.letter for node in graph.nodes)


def layer_ops(graph):
    return [node.op.name for node in graph.nodes if node.inputs]


def inner_transposes(graph):
    return [
        node
        for node in graph.nodes
        if isinstance(node.op, Transpose) and node.inputs[0].inputs and not graph.is_output(node)
    ]
