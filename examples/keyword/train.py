"""Train a keyword spotter on synthesised words; write model.onnx.

The model takes a second of 16 kHz samples as [batch, 16000], at the scale of int16. Its
spectrogram is ordinary PyTorch: nothing in it is written for qir.
"""

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from voices import RATE, TEST_SEED, WORDS, recordings

FFT_SIZE, HOP, BANDS = 512, 320, 24
EPOCHS, BATCH = 25, 64


def mel_filters(lowest=60, highest=7600):
    """[BANDS, bins]: triangles that are evenly spaced on the mel scale."""
    bins, ends = (
        np.log1p(f / 700)
        for f in (np.fft.rfftfreq(FFT_SIZE, 1 / RATE), np.array([lowest, highest]))
    )
    centres, width = np.linspace(*ends, BANDS + 2, retstep=True)
    return torch.tensor(1 - abs(bins - centres[1:-1, None]) / width).clamp(min=0).float()


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(FFT_SIZE))
        self.register_buffer("filters", mel_filters())

    def forward(self, samples):
        parts = torch.stft(
            samples / 32768, FFT_SIZE, HOP, window=self.window, center=False, return_complex=False
        )
        return torch.log(self.filters @ parts.square().sum(-1) + 1e-6)


def classifier():
    def block(inputs, outputs):
        return nn.Conv1d(inputs, outputs, 5, stride=2), nn.BatchNorm1d(outputs), nn.ReLU()

    return nn.Sequential(
        *(nn.BatchNorm1d(BANDS), *block(BANDS, 24), *block(24, 32)),
        *(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(32, len(WORDS))),
    )


def features(count, seed):
    samples, labels = recordings(count, seed)
    return LogMel()(torch.from_numpy(samples).float()), torch.from_numpy(labels)


def main():
    warnings.simplefilter("ignore")  # of the exporter, which needs `return_complex=False`
    torch.manual_seed(0)
    model, (x, y) = classifier(), features(1920, TEST_SEED + 2)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(x) // BATCH)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch], label_smoothing=0.05).backward()
            optimizer.step()
            schedule.step()
    x, y = features(300, TEST_SEED)
    print(f"top-1 on the test set: {(model.eval()(x).argmax(1) == y).float().mean():.2%}")
    torch.onnx.export(
        nn.Sequential(LogMel(), model).eval(),
        (torch.zeros(1, RATE),),
        Path(__file__).with_name("model.onnx"),
        input_names=["samples"],
        output_names=["scores"],
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
