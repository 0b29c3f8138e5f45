"""ONNX Runtime, OpenVINO and LiteRT, each set up for its shortest call from Python.

Every runtime gets static shapes and buffers bound ahead of time. A call copies the input in, runs
the model and returns the output, which the next call may overwrite.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.cache import Array
from benchmarks.models import FEW_BIT, Model
from benchmarks.peers.quantizers import quantize

Call = Callable[[], Array]


def peer_calls(model: Model, x: Array, threads: int = 1) -> dict[str, Call]:
    """Every runtime that can run the model, by name, each bound to the preprocessed batch `x`."""
    calls = {
        "ORT f32": onnxruntime_call(model.path, x, threads),
        "OpenVINO f32": openvino_call(model.path, x, threads),
    }
    if model.name not in FEW_BIT:  # each runtime gets the file of its own quantizer
        calls["ORT int8"] = onnxruntime_call(quantize(model, "ort-minmax").path, x, threads)
        calls["OpenVINO int8"] = openvino_call(quantize(model, "nncf").path, x, threads)
    for name, path in (("f32", model.tflite("float")), ("int8", model.tflite("int8"))):
        if path is not None:
            calls[f"LiteRT {name}"] = litert_call(path, x, threads)
    return calls


def onnxruntime_call(path: Path, x: Array | dict[str, Array], threads: int = 1) -> Call:
    import onnx
    import onnxruntime as ort

    source = onnx.load(path)
    feeds = x if isinstance(x, dict) else {source.graph.input[0].name: x}
    for port in (port for port in source.graph.input if port.name in feeds):
        for dim, length in zip(
            port.type.tensor_type.shape.dim, feeds[port.name].shape, strict=True
        ):
            dim.dim_value = length
    del source.graph.value_info[:]  # they still speak of a dynamic batch
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = ort.InferenceSession(
        source.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    copies = [(array.copy(), array) for array in feeds.values()]
    output: Array = session.run(None, feeds)[0]
    binding = session.io_binding()
    for name, (buffer, _) in zip(feeds, copies, strict=True):
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(buffer))
    binding.bind_ortvalue_output(
        session.get_outputs()[0].name, ort.OrtValue.ortvalue_from_numpy(output)
    )

    def call() -> Array:
        for buffer, array in copies:
            buffer[...] = array
        session.run_with_iobinding(binding)
        return output

    return call


def openvino_call(path: Path, x: Array | dict[str, Array], threads: int = 1) -> Call:
    import openvino as ov

    core = ov.Core()
    source = core.read_model(path)
    feeds = x if isinstance(x, dict) else {source.input().any_name: x}
    source.reshape({name: list(array.shape) for name, array in feeds.items()})
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 on hosts that have it
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(source, "CPU", config).create_infer_request()
    copies = [(request.get_tensor(name).data, array) for name, array in feeds.items()]
    output: Array = request.get_output_tensor().data
    infer = super(ov.InferRequest, request).infer  # the binding under the slow Python wrapper

    def call() -> Array:
        for buffer, array in copies:
            buffer[...] = array
        infer({}, True, False)  # no new inputs, outputs not copied, no strings
        return output

    return call


def litert_call(path: Path, x: Array, threads: int = 1) -> Call:
    """For an int8 file, the input is quantized outside the call and the output stays int8."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path), num_threads=threads)
    source = interpreter.get_input_details()[0]
    inlet, outlet = source["index"], interpreter.get_output_details()[0]["index"]
    interpreter.resize_tensor_input(inlet, x.shape)
    interpreter.allocate_tensors()
    if source["dtype"] == np.int8:
        step, zero_point = source["quantization"]
        x = np.clip(np.rint(x / step) + zero_point, -128, 127).astype(np.int8)

    def call() -> Array:
        interpreter.set_tensor(inlet, x)
        interpreter.invoke()
        output: Array = interpreter.get_tensor(outlet)
        return output

    return call
