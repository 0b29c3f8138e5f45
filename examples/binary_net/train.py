"""Train a network with binary weights and 2-bit activations on drawn digits; write model.onnx.

The model takes float32 [batch, 1, 28, 28], pixels / 255, and gives 10 logits.
"""

import warnings
from pathlib import Path

import torch
from data import SIDE, TEST_SEED, digits
from torch import Tensor, nn
from torch.nn.utils import parametrize

STEPS = 2000
BATCH = 64

# The half-wave Gaussian quantizer: the best four even levels for the positive half of N(0, 1).
LEVEL_STEP = 0.538
THRESHOLDS = (0.0, 0.807, 1.345)


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


class Binarize(nn.Module):
    """Turns each filter into its signs times its mean magnitude."""

    def forward(self, weight: Tensor) -> Tensor:
        alpha = weight.abs().mean(dim=tuple(range(1, weight.ndim)), keepdim=True)
        return straight_through(torch.where(weight < 0, -alpha, alpha), weight)


class Quantizer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        first, second, third = ((x > threshold).float() for threshold in THRESHOLDS)
        value = LEVEL_STEP * (first + second + third)
        if not self.training:
            return value
        return straight_through(value, nn.functional.hardtanh(x, 0, 3 * LEVEL_STEP))


def binary(layer: nn.Module) -> nn.Module:
    return parametrize.register_parametrization(layer, "weight", Binarize())


def network() -> nn.Sequential:
    def conv(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    return nn.Sequential(
        *(conv(1, 16), nn.MaxPool2d(2), nn.BatchNorm2d(16), Quantizer()),
        *(binary(conv(16, 32)), nn.BatchNorm2d(32), Quantizer()),
        *(binary(conv(32, 32)), nn.MaxPool2d(2), nn.BatchNorm2d(32), Quantizer()),
        *(binary(conv(32, 64)), nn.MaxPool2d(2), nn.BatchNorm2d(64), Quantizer()),
        *(nn.Flatten(), binary(nn.Linear(64 * 3 * 3, 64)), nn.BatchNorm1d(64), Quantizer()),
        nn.Linear(64, 10),
    )


def batch(count: int, seed: int) -> tuple[Tensor, Tensor]:
    images, labels = digits(count, seed)
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels)


def train(model: nn.Module) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.03)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, STEPS, pct_start=0.1)
    for step in range(1, STEPS + 1):
        x, y = batch(BATCH, seed=TEST_SEED + step)
        loss = nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step} of {STEPS}: loss {loss.item():.3f}", flush=True)


def export(model: nn.Module, path: Path) -> None:
    """Store binary weights as the constants they stand for, and keep every batch norm."""
    for layer in model.children():
        if parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "weight")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            model,
            (torch.zeros(1, 1, SIDE, SIDE),),
            path,
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
            do_constant_folding=False,
            opset_version=17,
            dynamo=False,
        )


def main() -> None:
    torch.manual_seed(0)
    model = network()
    train(model)
    model.eval()
    x, y = batch(2000, TEST_SEED)
    with torch.no_grad():
        print(f"top-1 on the test set: {(model(x).argmax(1) == y).float().mean():.2%}")
    export(model, Path(__file__).with_name("model.onnx"))


if __name__ == "__main__":
    main()
