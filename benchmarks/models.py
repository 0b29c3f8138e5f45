"""The benchmark models and their data. `python -m benchmarks.models` fetches what is missing."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from benchmarks import coco, imagenet
from benchmarks.cache import CHECKOUT, Array, cached_file

if TYPE_CHECKING:
    import torch

ZOO = CHECKOUT.parent / "shared" / "zoo"
CALIBRATION_SAMPLES = 256


@dataclass(frozen=True)
class Data:
    """Samples in the layout of the model's input."""

    raw: Array  # as stored, such as uint8 pixels: for a model given `Model.preprocessing`
    x: Array  # float32 and preprocessed: for the model file as it is
    y: Array | None


@dataclass(frozen=True)
class Model:
    name: str
    dataset: str
    channels_first: bool = False
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    timm: str | None = None  # the name on the model hub, for a model that is not in the zoo

    @property
    def path(self) -> Path:
        """The ONNX file."""
        if self.timm is None:
            return ZOO / "models" / f"{self.name}.onnx"
        return cached_file(f"models/{self.name}.onnx", partial(imagenet.export_onnx, self.timm))

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The keywords that make qir take raw values; empty if it already does."""
        keywords = {"scale": self.scale, "mean": self.mean, "std": self.std}
        return {key: value for key, value in keywords.items() if value != getattr(Model, key)}

    @cached_property
    def calib(self) -> Data:
        return self._data("calib", CALIBRATION_SAMPLES)

    @cached_property
    def test(self) -> Data:
        return self._data("test", None)

    def tflite(self, kind: Literal["float", "int8"]) -> Path | None:
        """The TFLite twin, if there is one. That of kws has the same layers but other weights."""
        path = ZOO / "models" / f"{self.name}_{kind}.tflite"
        return path if path.exists() else None

    def module(self) -> "torch.nn.Module":
        if self.timm is None:
            raise ValueError(f"{self.name} has no PyTorch form; the ImageNet models do")
        return imagenet.timm_module(self.timm)

    def data_path(self, split: Literal["calib", "test"]) -> Path:
        """The .npz file of raw samples, channels last, with all that the split has."""
        name = f"{self.dataset}_{split}.npz"
        write = {"imagenet": imagenet.write_photos, "coco": coco.write_canvases}.get(self.dataset)
        if not write:
            return ZOO / "data" / name
        return cached_file(f"data/{name}", partial(write, ZOO / "data" / self.dataset / split))

    def _data(self, split: Literal["calib", "test"], limit: int | None) -> Data:
        with np.load(self.data_path(split)) as stored:
            raw = stored["x"][:limit]
            y = stored["y"][:limit] if "y" in stored else None
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        x = (raw.astype(np.float32) * np.float32(self.scale) - mean) / std
        if self.channels_first:
            raw, x = (np.ascontiguousarray(np.moveaxis(array, -1, 1)) for array in (raw, x))
        return Data(raw, x, y)


_unit_range = partial(Model, channels_first=True, scale=1 / 255)
_normalized = partial(_unit_range, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

MODELS = {
    model.name: model
    for model in (
        Model("resnet8", "cifar10"),
        Model("kws", "kws"),
        Model("vww", "vww", scale=1 / 255),
        Model("ad01", "ad01"),
        Model("ad01_keras", "ad01"),
        _normalized("resnet20", "cifar10"),
        _normalized("resnet20_bn", "cifar10"),
        _normalized("resnet18", "imagenet", timm="resnet18.a1_in1k"),
        _normalized("mobilenetv2", "imagenet", timm="mobilenetv2_100.ra_in1k"),
        _normalized("mobilenetv3_small", "imagenet", timm="mobilenetv3_small_100.lamb_in1k"),
        _normalized("efficientnet_lite0", "imagenet", timm="efficientnet_lite0.ra_in1k"),
        _normalized("efficientnet_b0", "imagenet", timm="efficientnet_b0.ra_in1k"),
        Model("yolox_nano", "coco", channels_first=True),
        _normalized("resnet50", "imagenet", timm="resnet50.a1_in1k"),
        _unit_range("hwgq_cifar", "cifar10"),
        _unit_range("cnv_w1a1", "cifar10"),
        _unit_range("cnv_w2a2", "cifar10"),
        _unit_range("tfc_1w1a", "mnist"),
        _unit_range("tfc_1w2a", "mnist"),
        _unit_range("tfc_2w2a", "mnist"),
    )
}

SMALL = ("resnet8", "kws", "vww", "ad01", "resnet20")
IMAGENET = ("resnet18", "mobilenetv2", "mobilenetv3_small", "efficientnet_lite0")
NINE = SMALL + IMAGENET
WITH_SILU = ("yolox_nano", "efficientnet_b0")
FEW_BIT = ("hwgq_cifar", "cnv_w1a1", "cnv_w2a2", "tfc_1w1a", "tfc_1w2a", "tfc_2w2a")


def main() -> None:
    for model in MODELS.values():
        print(f"{model.name:20}{model.test.x.shape!s:22}{model.path}", flush=True)


if __name__ == "__main__":
    main()
