"""The ImageNet side of the benchmarks: timm's pretrained models, and decoded photos."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import MagicMock

import numpy as np

from benchmarks.cache import Array

if TYPE_CHECKING:
    import torch

SIDE = 224

# timm imports these for data loading and detection backbones; building a classifier uses none.
_TORCHVISION = (
    "torchvision",
    "torchvision.datasets",
    "torchvision.models.feature_extraction",
    "torchvision.ops.misc",
    "torchvision.transforms",
    "torchvision.transforms.functional",
)


def timm_module(name: str) -> "torch.nn.Module":
    """A pretrained timm model in inference mode, downloaded on first use."""
    import torch

    placeholders = {module: MagicMock() for module in _TORCHVISION if module not in sys.modules}
    for placeholder in placeholders.values():
        placeholder.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
    sys.modules.update(placeholders)
    try:
        import timm
    finally:
        for module in placeholders:  # torch's exporters would take them for the real thing
            del sys.modules[module]
    model: torch.nn.Module = timm.create_model(name, pretrained=True)
    return model.eval()


def export_onnx(name: str, path: Path) -> None:
    """Write a timm model as one ONNX file with a dynamic batch."""
    import torch

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            timm_module(name),
            (torch.zeros(1, 3, SIDE, SIDE),),
            path,
            input_names=["input"],
            output_names=["logits"],
            dynamic_axes={"input": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )


def write_photos(folder: Path, path: Path) -> None:
    """Write an .npz of centre crops (uint8, NHWC). A photo's name starts with its class."""
    files = sorted(folder.glob("*.jpg"))
    x = np.stack([_centre_crop(file) for file in files])
    np.savez(path, x=x, y=np.array([int(file.name[:4]) for file in files]))


def _centre_crop(file: Path) -> Array:
    from PIL import Image

    with Image.open(file) as photo:
        left, top = ((side - SIDE) // 2 for side in photo.size)
        return np.asarray(photo.convert("RGB").crop((left, top, left + SIDE, top + SIDE)))
