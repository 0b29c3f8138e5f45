"""What must hold of every compiled model, checked through the public interface alone."""

import numpy as np

import qir
from tests.support.onnx_models import onnxruntime_outputs


def outputs_of(graph, x, *backend, **options):
    y = qir.build(graph, *backend, **options)(np.float32(x))
    return y if isinstance(y, tuple) else (y,)


def least_sqnr(expected, actual):
    def sqnr(a, b):
        assert a.shape == b.shape
        power = np.square([a, a - b], dtype=np.float64).reshape(2, -1).sum(1) + 1e-300
        return 10 * np.log10(power[0] / power[1])

    return min(sqnr(a, b) for a, b in zip(expected, actual, strict=True))


def assert_same_everywhere(program, x, folder):
    """NumPy, C for the host, portable C, a reloaded .qir file and exact ONNX all agree."""
    assert qir.show(program)["integer_only"]
    for name in ("program.qir", "program.onnx"):
        qir.save(program, folder / name)
    expected = outputs_of(program, x)
    for actual in (
        outputs_of(program, x, "native"),
        outputs_of(program, x, "native", target="portable"),
        outputs_of(qir.load(folder / "program.qir"), x),
        onnxruntime_outputs(folder / "program.onnx", {"x": np.float32(x)}),
    ):
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(a, b)
