"""ONNX Runtime's and NNCF's post-training quantizers, and the outputs of what they make."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cache import CACHE, Array, cached_array, cached_file
from benchmarks.models import Model

# Setting up (imports, ONNX Runtime's graph clean-up) is kept apart from the job, which is timed.
Job = Callable[[Path], object]

_BATCH = 32


@dataclass(frozen=True)
class Quantized:
    path: Path
    seconds: float  # on the wall clock
    cpu_seconds: float  # summed over threads


def _onnxruntime_job(model: Model, method: str, weights: str) -> Job:
    import onnx
    from onnxruntime import quantization as ortq

    def prepare(path: Path) -> None:
        ortq.quant_pre_process(model.path, path, skip_symbolic_shape=True)
        source = onnx.load(path)
        opset = next(x.version for x in source.opset_import if not x.domain)
        if opset < 13:  # which brought steps for each channel
            onnx.save(onnx.version_converter.convert_version(source, 13), path)

    prepared = cached_file(f"peers/{model.name}.prepared.onnx", prepare)
    name, x = _input_name(prepared), model.calib.x
    # Batches are faster than single samples; the percentile calibrator needs them equal in size.
    most = onnx.load(prepared).graph.input[0].type.tensor_type.shape.dim[0].dim_value or _BATCH
    size = max(size for size in range(1, most + 1) if len(x) % size == 0)
    feeds = ({name: batch} for batch in np.split(x, len(x) // size))

    return lambda out: ortq.quantize_static(
        prepared,
        out,
        ort_reader(feeds),
        per_channel=True,
        activation_type=ortq.QuantType.QUInt8,
        weight_type=ortq.QuantType[weights],
        calibrate_method=ortq.CalibrationMethod[method],
    )


def ort_reader(feeds: Iterator[dict[str, Array]]) -> Any:
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    return Reader()


def _nncf_job(model: Model, mixed: bool) -> Job:
    import nncf
    import nncf.onnx.quantization.quantize_model  # or the timed job would import it
    import onnx

    nncf.set_log_level(logging.ERROR)
    name, x = _input_name(model.path), model.calib.x
    dataset = nncf.Dataset([{name: sample[None]} for sample in x])
    options = {}
    if mixed:
        advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
        options = {"preset": nncf.QuantizationPreset.MIXED, "advanced_parameters": advanced}
    return lambda out: onnx.save(
        nncf.quantize(onnx.load(model.path), dataset, subset_size=len(x), **options), out
    )


QUANTIZERS: dict[str, Callable[[Model], Job]] = {
    "ort-minmax": partial(_onnxruntime_job, method="MinMax", weights="QInt8"),
    "ort-percentile": partial(_onnxruntime_job, method="Percentile", weights="QInt8"),
    "nncf": partial(_nncf_job, mixed=False),
    "nncf-mixed": partial(_nncf_job, mixed=True),
    "ort-w4a8": partial(_onnxruntime_job, method="MinMax", weights="QInt4"),
}
W8A8 = ("ort-minmax", "ort-percentile", "nncf", "nncf-mixed")


def quantize(model: Model, peer: str, recompute: bool = False) -> Quantized:
    """A peer's QDQ file for `model.calib`. Times are cached too: recompute to compare them."""
    stem = f"peers/{model.name}.{peer}"

    def write_model_and_times(times: Path) -> None:
        job = QUANTIZERS[peer](model)
        wall, cpu = time.perf_counter(), time.process_time()
        with redirect_stdout(StringIO()):  # the peers' progress messages
            cached_file(f"{stem}.onnx", job, recompute=True)
        times.write_text(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
        (CACHE / f"{stem}.npy").unlink(missing_ok=True)  # outputs of the file just replaced

    times = cached_file(f"{stem}.json", write_model_and_times, recompute)
    return Quantized(CACHE / f"{stem}.onnx", *json.loads(times.read_text()))


def peer_outputs(model: Model, peer: str) -> Array:
    """The outputs of a peer's quantized model on `model.test`."""
    path = quantize(model, peer).path
    return cached_array(f"peers/{model.name}.{peer}", lambda: simulate(path, model.test.x))


def float_outputs(model: Model, recompute: bool = False) -> Array:
    """The outputs of the source model on `model.test`."""
    name = f"peers/{model.name}.float"
    return cached_array(name, lambda: simulate(model.path, model.test.x), recompute)


def simulate(path: Path, x: Array) -> Array:
    """Run an ONNX file node by node: fused integer kernels can saturate, float ones cannot."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    size = max(1, min(_BATCH, 2**18 // x[0].size))  # few large images, to stay in the cache
    batches = (x[start : start + size] for start in range(0, len(x), size))
    return np.concatenate([session.run(None, {name: batch})[0] for batch in batches])


def _input_name(path: Path) -> str:
    import onnx

    return str(onnx.load(path).graph.input[0].name)
