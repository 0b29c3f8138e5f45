"""The peers' quantized models, made as each recommends for transformers, and their runtimes."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization as ortq

from benchmarks.cache import Array, cached_array, cached_file
from benchmarks.peers.runtimes import Call, onnxruntime_call, openvino_call
from benchmarks.transformers.tasks import Feeds, Task


def samples(feeds: Feeds) -> Iterator[Feeds]:
    for rows in zip(*feeds.values(), strict=True):
        yield {name: row[None] for name, row in zip(feeds, rows, strict=True)}


def _source(task: Task) -> onnx.ModelProto:
    model = onnx.load(task.path)
    if model.opset_import[0].version < 13:  # which has no steps per channel
        return onnx.version_converter.convert_version(model, 13)
    return model


def _static(task: Task, path: Path) -> None:
    feeds = samples(task.calib)
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    ortq.quantize_static(
        _source(task),
        path,
        reader,
        per_channel=True,
        activation_type=ortq.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm", "Conv"],
    )


def _dynamic(task: Task, path: Path) -> None:
    ortq.quantize_dynamic(task.path, path, ["MatMul", "Gemm"], per_channel=True)


def _nncf(task: Task, path: Path) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    data, kind = nncf.Dataset(list(samples(task.calib))), nncf.ModelType.TRANSFORMER
    onnx.save(nncf.quantize(_source(task), data, model_type=kind), path)


QUANTIZERS = {"ORT static": _static, "ORT dynamic": _dynamic, "NNCF": _nncf}


def _stem(task: Task, peer: str) -> str:
    return f"peers/{task.name}.{peer.lower().replace(' ', '-')}"


def model_path(task: Task, peer: str) -> Path:
    if peer == "float":
        return task.path
    return cached_file(f"{_stem(task, peer)}.onnx", partial(QUANTIZERS[peer], task))


def outputs(task: Task, peer: str) -> Array:
    """On the test data, with no kernel that can saturate."""

    def compute() -> Array:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = ort.InferenceSession(model_path(task, peer), options)
        return np.concatenate([session.run(None, feed)[0] for feed in samples(task.test)])

    return cached_array(_stem(task, peer), compute)


def calls(task: Task, x: Feeds, threads: int) -> dict[str, Call]:
    return {
        "ORT f32": onnxruntime_call(task.path, x, threads),
        "ORT static": onnxruntime_call(model_path(task, "ORT static"), x, threads),
        "ORT dynamic": onnxruntime_call(model_path(task, "ORT dynamic"), x, threads),
        "OpenVINO f32": openvino_call(task.path, x, threads),
        "OpenVINO int8": openvino_call(model_path(task, "NNCF"), x, threads),
    }
