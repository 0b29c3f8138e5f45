"""Pictures as samples: a folder of them, with a subfolder for each class if they have labels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qir.data.dataset import Batch, Dataset
from qir.errors import DataError
from qir.files import protect
from qir.ir import Array, Ints, Node

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # none calls another program
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageDataset(Dataset):
    """Pixels from 0 to 255, resized so as to cover the input and cropped about the centre.

    Float and 32-bit pictures have no full scale to map to 255, so they keep their values.
    """

    def __init__(self, path: Path, node: Node) -> None:
        self._node = node
        shape = (*node.shape, 1) if len(node.shape) == 2 else node.shape
        if len(shape) != 3 or not {shape[0], shape[2]} & _MODES.keys():
            raise DataError(
                f"{path} holds pictures, but input {node.name!r} is {node.type}, which is no image "
                "of 1, 3 or 4 channels; give a .npy or .npz file"
            )
        self._channels_first = shape[2] not in _MODES or (shape[0] in (1, 3) and shape[2] == 4)
        height, width, channels = (*shape[1:], shape[0]) if self._channels_first else shape
        self._size, self._mode = (width, height), _MODES[channels]
        self._files = _pictures(path) if path.is_dir() else [path]
        if not self._files:
            raise DataError(f"{path} has no pictures: expected {', '.join(sorted(SUFFIXES))} files")
        for file in self._files:
            protect(file, "a picture of the data")
        self._y = _labels(path, self._files) if path.is_dir() else None
        self.labelled = self._y is not None

    def __len__(self) -> int:
        return len(self._files)

    def read(self, indices: Ints) -> Batch:
        x = np.empty((len(indices), *self._node.shape), np.float32)
        for row, index in zip(x, indices, strict=True):
            pixels = np.atleast_3d(self._pixels(self._files[index]))
            row[...] = (np.moveaxis(pixels, 2, 0) if self._channels_first else pixels).reshape(
                row.shape
            )
        return Batch({self._node.name: x}, None if self._y is None else self._y[indices])

    def _pixels(self, path: Path) -> Array:
        try:
            with Image.open(path, formats=_FORMATS) as file:
                image = ImageOps.exif_transpose(file)
                if image.mode[0] in "IF":  # deep grey, which `convert` would clip
                    has_16_bits = image.mode.startswith("I;16") or (
                        image.mode == "I" and file.format != "TIFF"
                    )
                    return self._deep_grey(np.asarray(image) / (257 if has_16_bits else 1), path)
                if image.has_transparency_data:
                    image = image.convert("RGBA")
                return np.asarray(ImageOps.fit(image.convert(self._mode), self._size))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError(f"cannot read the picture {path}: {error}; remove it") from None

    def _deep_grey(self, values: Array, path: Path) -> Array:
        if not np.isfinite(values).all():
            raise DataError(f"the picture {path} holds NaN or an infinity; repair or remove it")
        grey = np.asarray(ImageOps.fit(Image.fromarray(values.astype(np.float32)), self._size))
        grey = grey.clip(values.min(), values.max())  # resampling overshoots at edges
        return np.dstack([np.full_like(grey, 255) if band == "A" else grey for band in self._mode])


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise DataError(f"cannot read {folder}: {error.strerror}") from None


def _pictures(root: Path) -> list[Path]:
    found, pending, seen = [], [root], set()
    while pending:
        if (folder := pending.pop()).resolve() not in seen:  # links can form a loop
            seen.add(folder.resolve())
            entries = _visible(folder)
            pending += [entry for entry in entries if entry.is_dir()]
            found += [e for e in entries if e.suffix.lower() in SUFFIXES and e.is_file()]
    return sorted(found)


def _labels(root: Path, files: list[Path]) -> Array | None:
    """Subfolders named by numbers are those classes; others count from 0 in sorted order."""
    if any(file.parent == root for file in files):
        return None
    folders = [entry.name for entry in _visible(root) if entry.is_dir()]
    numbered = all(name.isdecimal() and len(name) < 10 for name in folders)
    classes = {name: int(name) if numbered else i for i, name in enumerate(folders)}
    return np.array([classes[file.relative_to(root).parts[0]] for file in files], np.int64)
