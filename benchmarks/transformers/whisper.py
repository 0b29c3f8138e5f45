"""The encoder of OpenAI's Whisper (Radford et al., 2022) as an ONNX file, and its features."""

import wave
from pathlib import Path

import numpy as np

from benchmarks.cache import Array

RATE, WINDOW, HOP, BANDS, FRAMES = 16000, 400, 160, 80, 3000
_HEAD_WIDTH = 64


def export_encoder(repository: str, path: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional

    tensors = load_file(hf_hub_download(repository, "model.safetensors"))
    blocks = sum(".encoder." in name and name.endswith("fc1.bias") for name in tensors)

    heads = len(tensors["model.encoder.conv1.weight"]) // _HEAD_WIDTH

    def of(name):
        return tensors[f"model.encoder.{name}.weight"], tensors.get(f"model.encoder.{name}.bias")

    def norm(x, name):
        return functional.layer_norm(x, of(name)[0].shape, *of(name))

    def dense(x, name):
        return functional.linear(x, *of(name))

    def attend(x, name):
        shape = (-1, FRAMES // 2, heads, _HEAD_WIDTH)
        parts = (dense(x, f"{name}.{part}_proj").reshape(shape).transpose(1, 2) for part in "qkv")
        y = functional.scaled_dot_product_attention(*parts, scale=_HEAD_WIDTH**-0.5)
        return dense(y.transpose(1, 2).flatten(2), f"{name}.out_proj")

    class Encoder(torch.nn.Module):
        def forward(self, x):
            x = functional.gelu(functional.conv1d(x, *of("conv1"), padding=1))
            x = functional.gelu(functional.conv1d(x, *of("conv2"), stride=2, padding=1))
            x = x.transpose(1, 2) + of("embed_positions")[0]
            for block in (f"layers.{i}" for i in range(blocks)):
                x = x + attend(norm(x, f"{block}.self_attn_layer_norm"), f"{block}.self_attn")
                hidden = dense(norm(x, f"{block}.final_layer_norm"), f"{block}.fc1")
                x = x + dense(functional.gelu(hidden), f"{block}.fc2")
            return norm(x, "layer_norm")

    names = {"input_names": ["input"], "output_names": ["output"]}
    batch = {"input": {0: "batch"}, "output": {0: "batch"}}
    example = (torch.zeros(1, BANDS, FRAMES),)
    torch.onnx.export(
        Encoder(), example, path, dynamic_axes=batch, opset_version=17, dynamo=False, **names
    )


def recording(path: Path) -> Array:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768


def features(audio: Array) -> Array:
    """The log-mel spectrogram of up to 30 seconds, padded with silence."""
    audio = np.pad(np.pad(audio, (0, FRAMES * HOP - len(audio))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(audio, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    logs = np.log10(np.maximum(_mel_filters() @ power.T, 1e-10))
    return np.float32((np.maximum(logs, logs.max() - 8) + 4) / 4)


def _mel_filters() -> Array:
    """Slaney's: triangles of equal area, spaced evenly up to 1 kHz and by ratio above it."""
    per_mel = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / per_mel, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(per_mel * (mels - 15)))
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])
