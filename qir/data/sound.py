"""WAV files as samples. libsndfile reads them, and only the windows that are asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from soundfile import SoundFile, SoundFileError

from qir.data.reading import Reading
from qir.data.windows import Window, WindowedDataset
from qir.errors import DataError
from qir.ir import Array, Ints, Node

_FULL_SCALE = 1 << 15


class SoundDataset(WindowedDataset):
    """16-bit samples, as a microphone gives them, whatever the depth of the files.

    Several channels are averaged unless the input has an axis for them. A recording that is shorter
    than a window is followed by silence.
    """

    def __init__(self, files: Sequence[Path], y: Ints | None, node: Node, reading: Reading) -> None:
        self._files = files
        lengths, channels = [], []
        rate, setter = reading.sample_rate, "the model takes"
        for path in files:
            with _opened(path) as file:
                if rate is None:
                    rate, setter = file.samplerate, f"{path} has"
                if file.samplerate != rate:
                    raise DataError(
                        f"{path} has a sample rate of {file.samplerate} Hz, but {setter} {rate} "
                        "Hz; resample it"
                    )
                if not file.frames:
                    raise DataError(f"{path} holds no sound; remove it")
                lengths.append(file.frames)
                channels.append(file.channels)
        self.reading = replace(reading, sample_rate=rate)
        axes = [length for length in node.shape if length > 1]
        self._channels = min(axes) if len(axes) == 2 else 1
        window = Window.fitting(node, self._channels)
        for path, count in zip(files, channels, strict=True):
            if len(axes) > 2 or self._channels not in (1, count):
                raise DataError(
                    f"{path} is sound in {count} channel{'s' * (count > 1)}, but input "
                    f"{node.name!r} is {node.type}. If the model takes features such as a "
                    "spectrogram, give those in a .npy or .npz file"
                )
        assert window
        super().__init__(node, window, reading.hop, lengths, y)

    def element_type(self, name: str) -> np.dtype[Any]:
        return np.dtype(np.int16)

    def windows(self, recording: int, starts: Ints) -> Array:
        path = self._files[recording]
        with _opened(path) as file:
            is_ready = file.subtype == "PCM_16" and file.channels == self._channels
            shape = (len(starts), self.window.length, file.channels)
            sound = np.zeros(shape, np.int16 if is_ready else np.float32)
            for window, start in zip(sound, starts, strict=True):
                file.seek(int(start))
                file.read(out=window)
        if is_ready:
            return sound
        if not np.isfinite(sound).all():
            raise DataError(f"{path} holds NaN or an infinity; repair or remove it")
        if sound.shape[-1] != self._channels:
            sound = sound.mean(-1, keepdims=True)
        np.multiply(sound, _FULL_SCALE, out=sound)
        return np.asarray(np.rint(sound, out=sound).clip(-_FULL_SCALE, _FULL_SCALE - 1, out=sound))


@contextmanager
def _opened(path: Path) -> Iterator[SoundFile]:
    try:
        with SoundFile(path) as file:
            yield file
    except SoundFileError as error:
        reason = getattr(error, "error_string", error)
        raise DataError(f"cannot read the sound in {path}: {reason}") from None
