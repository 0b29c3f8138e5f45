"""Fourier transforms: imported against their sources, and in integers against NumPy's FFT."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import qir
from qir import ops
from qir.ir import DType, Graph


def sqnr(expected, got):
    return 10 * np.log10(
        np.sum(np.float64(expected) ** 2) / np.sum((np.float64(got) - expected) ** 2)
    )


def op_names(graph):
    return [node.op.name for node in graph.live_nodes]


def transform(op, length, dtype="i16"):
    graph = Graph()
    graph.set_outputs({"y": graph.add(op, graph.input("x", (2, length), DType.parse(dtype)))})
    return graph


def signals(length, reach):
    """Noise, and the inputs that drive the first, the last and a middle bin to their extremes."""
    t = np.arange(length)
    waves = [np.ones(length), (-1) ** t, np.sign(np.cos(t * np.pi / 4 + 0.1))]
    noise = np.random.default_rng(0).integers(-reach, reach, (3, length))
    return (
        np.float32([*noise, *(-reach * wave for wave in waves)])
        .clip(max=reach - 1)
        .reshape(3, 2, -1)
    )


@pytest.mark.parametrize("size", [4, 6, 16, 30, 98, 400, 512])
@pytest.mark.parametrize("features", ["parts", "power", "bands"])
def test_the_integer_fft_follows_numpy_and_is_the_same_everywhere(size, features):
    rng, bins = np.random.default_rng(size), size // 2 + 1
    window = np.hanning(size + 2)[1:-1] if size % 3 else np.ones(size)
    bands = rng.random((5, bins)) * (rng.random((5, bins)) < 0.4) * (features == "bands")
    op = ops.Stft(
        window=window, hop=3, power=features != "parts", bands=bands if bands.any() else []
    )
    graph, x = transform(op, size + 7), signals(size + 7, 2**15)
    program = qir.compile(graph, "fixpoint")
    got = qir.build(program, "numpy")(x)

    spectrum = np.fft.rfft([np.float64(x[..., i : i + size]) * window for i in (0, 3, 6)])
    expected = np.abs(spectrum) ** 2 if op.power else spectrum.view(np.float64)
    expected = np.moveaxis(expected @ bands.T if bands.any() else expected, 0, 2)
    assert sqnr(expected, got) > (70 if bands.any() else 115)
    if (size, features) in ((6, "parts"), (98, "power"), (400, "bands"), (512, "power")):
        np.testing.assert_array_equal(qir.build(program, "native")(x), got)
    if size in (6, 16, 30):
        np.testing.assert_array_equal(qir.build(program, "onnxruntime")(x), got)


def test_a_quiet_signal_keeps_its_precision_beside_the_range_of_int16():
    graph = transform(ops.Stft(window=np.hanning(512), hop=512), 512)
    x = np.float32(np.random.default_rng(0).integers(-2, 3, (4, 2, 512)))
    assert sqnr(qir.build(graph)(x), qir.build(qir.compile(graph, "fixpoint"), "numpy")(x)) > 40


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


HANN, MEL = torch.hann_window(48), torch.rand(33, 6, generator=torch.Generator().manual_seed(0))


def stft(x, n_fft=64, **options):
    return torch.stft(x, n_fft, 16, 48, HANN, return_complex=True, **options)


def as_convolutions(x, joined, size=64, taps=64):
    basis = torch.tensor(
        ops.fourier_basis(size, size // 2 + 1)[..., :taps] * np.hanning(taps)
    ).float()
    if joined:
        parts = torch.conv1d(x[:, None], basis.transpose(0, 1).reshape(-1, 1, taps), stride=16)
        return parts.chunk(2, 1)
    real = torch.conv1d(x[:, None], basis[:, :1], stride=16, padding=8)
    return real, torch.conv1d(x[:, None], -basis[:, 1:], stride=16, padding=8)


def power(parts):
    return parts[0] ** 2 + parts[1] * parts[1]


# Each with what it must become: an STFT's features, or None if no FFT can serve.
SPELLINGS = {
    "parts": (lambda x: torch.view_as_real(stft(x, center=False)), "parts"),
    "magnitude": (lambda x: stft(x, normalized=True).abs()[:, 1:20], "power"),
    "mel": (lambda x: (stft(x).abs().pow(2).transpose(1, 2) @ MEL + 1e-3).log(), "bands"),
    "mel on the left": (lambda x: MEL.T @ torch.view_as_real(stft(x)).square().sum(-1), "bands"),
    "real and imag": (lambda x: (z := stft(x) / 4).real ** 2 + z.imag**2, "power"),
    "two sides": (lambda x: torch.view_as_real(stft(x, onesided=False)), "parts"),
    "awkward size": (lambda x: stft(x, 53).abs(), None),
    "rfft of frames": (lambda x: torch.fft.rfft(x.unfold(1, 48, 24) * HANN, 60).abs(), "power"),
    "there and back": (lambda x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho")), "parts"),
    "complex fft": (lambda x: torch.fft.fft(torch.complex(x, x * 2), dim=1).imag, "parts"),
    "one convolution": (lambda x: power(as_convolutions(x, True)), "power"),
    "two convolutions": (lambda x: power(as_convolutions(x, False)).sqrt(), "power"),
    "a short window": (lambda x: power(as_convolutions(x, True, 64, 50)), "power"),
    "few filters": (lambda x: as_convolutions(x, True, 8, 8)[0], None),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_pytorch_spellings(name):
    function, features = SPELLINGS[name]
    x = torch.randn(8, 160, generator=torch.Generator().manual_seed(0))
    graph = qir.load(Module(function), x[:1])
    expected = function(x).numpy()
    np.testing.assert_allclose(
        qir.build(graph)(x.numpy()), expected, 1e-4, 1e-5 * abs(expected).max()
    )
    found = [node.op for node in graph.live_nodes if isinstance(node.op, ops.Stft)]
    kinds = {"bands" if op.bands.size else "power" if op.power else "parts" for op in found}
    assert kinds == ({features} if features else set())
    program = qir.compile(graph, "fixpoint", calib=x.numpy(), goal=0)
    assert sqnr(expected, qir.build(program, "numpy")(x.numpy())) > 50


def test_trained_filters_stay_a_convolution():
    basis = ops.fourier_basis(64, 33).reshape(-1, 1, 64)
    basis[40, 0, 7] += 0.01
    module = Module(lambda x: torch.conv1d(x[:, None], torch.tensor(basis).float()))
    assert "stft" not in op_names(qir.load(module, torch.zeros(1, 80)))


ONNX_CASES = [
    ("STFT", 17, (100, 1), [np.int64(10), np.hanning(20).astype("f")], {}),
    ("STFT", 17, (100, 2), [np.int64(7), None, np.int64(22)], {"onesided": 0}),
    ("DFT", 17, (12, 5, 1), [], {"onesided": 1}),
    ("DFT", 17, (3, 9, 2), [np.int64(16)], {"axis": 2, "inverse": 1}),
    ("DFT", 20, (4, 10, 1), [], {}),
    ("DFT", 20, (10, 4, 2), [np.int64(8), np.int64(-3)], {}),
]


@pytest.mark.parametrize(("op", "opset", "shape", "constants", "attributes"), ONNX_CASES)
def test_onnx_transforms(op, opset, shape, constants, attributes, tmp_path):
    names = ["" if c is None else f"c{i}" for i, c in enumerate(constants)]
    stored = [
        numpy_helper.from_array(np.asarray(c), n)
        for c, n in zip(constants, names, strict=True)
        if n
    ]
    x_info = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *shape])
    y_info = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    node = helper.make_node(op, ["x", *names], ["y"], **attributes)
    model = helper.make_model(
        helper.make_graph([node], "m", [x_info], [y_info], stored),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=9,
    )
    onnx.save(model, path := tmp_path / "m.onnx")
    x = np.float32(np.random.default_rng(0).normal(size=(1, *shape)))
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(qir.build(qir.load(path))(x), expected, atol=1e-4)
