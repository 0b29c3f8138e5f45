"""Pictures as samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qir.data.dataset import Batch, Dataset
from qir.data.reading import Reading
from qir.errors import DataError
from qir.ir import Array, Ints, Node

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # none calls another program
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageDataset(Dataset):
    """Pixels from 0 to 255, resized to cover the input and cropped, or else letterboxed.

    Float and 32-bit pictures have no full scale to map to 255, so they keep their values.
    """

    def __init__(self, files: Sequence[Path], y: Ints | None, node: Node, reading: Reading) -> None:
        self._files, self._y, self._node = files, y, node
        self.labelled = y is not None
        shape = (*node.shape, 1) if len(node.shape) == 2 else node.shape
        if len(shape) != 3 or not {shape[0], shape[2]} & _MODES.keys():
            raise DataError(
                f"{files[0]} is a picture, but input {node.name!r} is {node.type}, which is no "
                "image of 1, 3 or 4 channels; give a .npy or .npz file"
            )
        self._channels_first = shape[2] not in _MODES or (shape[0] in (1, 3) and shape[2] == 4)
        height, width, channels = (*shape[1:], shape[0]) if self._channels_first else shape
        self._size, self._mode = (width, height), _MODES[channels]
        self._bgr = reading.bgr and channels > 1
        self._letterbox, self._fill = reading.letterbox, reading.fill

    def __len__(self) -> int:
        return len(self._files)

    def read(self, indices: Ints) -> Batch:
        x = np.empty((len(indices), *self._node.shape), np.float32)
        for row, index in zip(x, indices, strict=True):
            pixels = np.atleast_3d(self._pixels(self._files[index]))
            if self._bgr:
                pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]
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
                return np.asarray(self._resized(image.convert(self._mode)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError(f"cannot read the picture {path}: {error}; remove it") from None

    def _resized(self, image: Image.Image) -> Image.Image:
        if not self._letterbox:
            return ImageOps.fit(image, self._size)
        grey = tuple(255 if band == "A" else self._fill for band in image.getbands())
        place = 0.5 if self._letterbox == "center" else 0
        color = grey if len(grey) > 1 else self._fill
        return ImageOps.pad(image, self._size, color=color, centering=(place, place))

    def _deep_grey(self, values: Array, path: Path) -> Array:
        if not np.isfinite(values).all():
            raise DataError(f"the picture {path} holds NaN or an infinity; repair or remove it")
        grey = np.asarray(self._resized(Image.fromarray(values.astype(np.float32))))
        ends = [values.min(), values.max(), *([self._fill] if self._letterbox else [])]
        grey = grey.clip(min(ends), max(ends))  # resampling overshoots at edges
        return np.dstack([np.full_like(grey, 255) if band == "A" else grey for band in self._mode])
