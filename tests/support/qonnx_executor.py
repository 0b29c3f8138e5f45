"""qonnx's own executor: the oracle for QONNX files."""

import numpy as np


def qonnx_executor(path):
    """A function from one sample, with its batch axis, to the model's first output."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.util.cleanup import cleanup_model

    model = cleanup_model(ModelWrapper(str(path)))
    source, result = model.graph.input[0].name, model.graph.output[0].name
    return lambda sample: execute_onnx(model, {source: sample})[result]


def qonnx_outputs(path, x):
    execute = qonnx_executor(path)
    return np.concatenate([execute(sample[None]) for sample in x])
