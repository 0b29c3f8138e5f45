"""COCO's pictures, as YOLOX takes them."""

from pathlib import Path

import numpy as np

from benchmarks.cache import Array

SIDE = 416


def canvases(pictures: list[Path]) -> Array:
    """BGR bytes, channels last, each picture in the top left of a grey square."""
    from PIL import Image

    x = np.full((len(pictures), SIDE, SIDE, 3), 114, np.uint8)
    for canvas, path in zip(x, pictures, strict=True):
        pixels = np.asarray(Image.open(path).convert("RGB"))[..., ::-1]
        canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
    return x


def write_canvases(folder: Path, path: Path) -> None:
    np.savez(path, x=canvases(sorted(folder.iterdir())))
