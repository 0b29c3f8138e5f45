"""The zoo's streaming models, and how speech becomes their steps."""

import wave
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import qir
from benchmarks.models import ZOO

RATE = 16000


def speech(name):
    with wave.open(str(ZOO / "data" / "speech" / f"{name}.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768


def _frames(audio, size, hop):
    return sliding_window_view(audio, size)[::hop]


def _magnitudes(audio):
    return np.abs(np.fft.rfft(_frames(audio, 512, 128)))[:, None]


def _spectra(audio):
    window = np.sqrt(np.hanning(513)[:-1])
    bins = np.fft.rfft(_frames(audio, 512, 256) * window)
    return np.stack([bins.real, bins.imag], -1)[:, :, None]


@dataclass(frozen=True)
class Streaming:
    name: str
    features: Callable
    state: dict
    options: dict = field(default_factory=dict)

    @property
    def path(self):
        return ZOO / "models" / f"{self.name}.onnx"

    def load(self):
        return qir.load(self.path, state=self.state, **self.options)

    def steps(self, audio):
        return np.float32(self.features(audio))


STREAMING = {
    model.name: model
    for model in (
        Streaming(
            "silero_vad",
            lambda audio: _frames(audio, 576, 512),
            {"state": "stateN"},
            {"dims": {"sequence": 576}, "constants": {"sr": 16000}},
        ),
        Streaming("dtln_1", _magnitudes, {"input_3": "tf_op_layer_stack_2"}),
        Streaming(
            "gtcrn", _spectra, {f"{k}_cache": f"{k}_cache_out" for k in ("conv", "tra", "inter")}
        ),
    )
}
