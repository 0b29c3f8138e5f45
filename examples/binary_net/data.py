"""Drawn digits: endless labelled images that need no download.

`python data.py digits.npz` writes the test set as `x` (uint8, [N, 28, 28, 1]) and `y`.
"""

import sys

import numpy as np
from numpy.typing import NDArray

SIDE = 28
TEST_SEED = 0  # training uses other seeds

# Each digit is one pen stroke through nine points "xy" of a 7 x 9 grid, y pointing down.
_STROKES = (
    "30 11 04 17 38 57 64 51 30",
    "12 21 30 31 33 34 35 37 38",
    "02 10 40 62 54 26 08 38 68",
    "01 30 51 53 24 55 57 38 07",
    "48 46 43 40 23 05 25 45 65",
    "60 10 12 04 33 65 57 38 07",
    "50 21 04 07 38 67 65 34 05",
    "00 30 60 52 44 35 36 27 28",
    "30 11 13 65 57 28 06 52 30",
    "63 34 03 01 30 61 64 57 28",
)
_GLYPHS = np.array(
    [[complex(int(xy[0]) - 3, int(xy[1]) - 4) for xy in stroke.split()] for stroke in _STROKES]
)
_CHUNK = 100  # images drawn at once; their temporaries stay in the cache


def digits(count: int = 2000, seed: int = TEST_SEED) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """`count` images, channels last, and their labels. Equal arguments give equal data."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(_GLYPHS), size=count)
    images = [_draw(labels[start : start + _CHUNK], rng) for start in range(0, count, _CHUNK)]
    return np.concatenate(images)[..., None], labels


def _draw(labels: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Points are complex numbers, in pixels from the centre of the image."""
    count = len(labels)

    def uniform(low: float, high: float) -> NDArray[np.float64]:
        return rng.uniform(low, high, (count, 1))

    def scatter(spread: float, points: int) -> NDArray[np.complex128]:
        return rng.normal(0, spread, (count, 2 * points)).view(np.complex128)

    shaky = _GLYPHS[labels] + scatter(0.55, _GLYPHS.shape[1])
    x, y = shaky.real * uniform(1.3, 2.2), shaky.imag * uniform(1.7, 2.4)
    slanted = x + y * uniform(-0.3, 0.3) + 1j * y
    pen = slanted * np.exp(1j * uniform(-0.3, 0.3)) + scatter(1.3, 1)

    digit = _ink(pen, width=uniform(0.8, 2.8)) * uniform(0.5, 1)
    scribble = _ink(scatter(7, 4), width=uniform(0.5, 1.8)) * uniform(0.2, 0.8)
    paper = uniform(0, 0.2) + uniform(0.02, 0.15) * rng.standard_normal((count, SIDE * SIDE))
    pixels = np.clip(np.maximum(digit, scribble) + paper, 0, 1)
    return np.rint(255 * pixels).astype(np.uint8).reshape(count, SIDE, SIDE)


def _ink(points: NDArray[np.complex128], width: NDArray[np.float64]) -> NDArray[np.float64]:
    """How much of each pixel is covered by the line through each row of points."""
    axis = np.arange(SIDE) - (SIDE - 1) / 2
    pixels = (axis + 1j * axis[:, None]).astype(np.complex64).ravel()
    corners = points.astype(np.complex64)[..., None]
    offset, segment = pixels - corners[:, :-1], np.diff(corners, axis=1)
    along = np.clip((offset * (1 / segment)).real, 0, 1)
    distance = np.abs(offset - along * segment).min(axis=1)
    coverage: NDArray[np.float64] = np.clip(width / 2 + 0.5 - distance, 0, 1)
    return coverage


if __name__ == "__main__":
    images, labels = digits()
    np.savez(sys.argv[1], x=images, y=labels)
