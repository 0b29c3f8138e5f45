"""How two folders of results differ, in a few lines."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file


def differences(old: Path, new: Path) -> Iterator[str]:
    for name in sorted({path.name for folder in (old, new) for path in folder.iterdir()}):
        before, after = old / name, new / name
        if not (before.exists() and after.exists()):
            sign, path = ("-", before) if before.exists() else ("+", after)
            yield f"{sign} {path.read_text().strip() if name == 'error.txt' else name}"
        elif before.read_bytes() != after.read_bytes():
            yield from (_tensors if name.endswith(".safetensors") else _lines)(before, after)


def _lines(old: Path, new: Path) -> Iterator[str]:
    # difflib takes minutes on megabytes of weights.
    result = subprocess.run(["diff", "-U0", old, new], capture_output=True, text=True, check=False)
    return iter(result.stdout.splitlines()[2:])


def _tensors(old: Path, new: Path) -> Iterator[str]:
    before, after = load_file(old), load_file(new)
    for name in sorted(before.keys() | after.keys()):
        a, b = before.get(name), after.get(name)
        if a is None or b is None:
            yield f"{'+' if a is None else '-'} tensor {name}"
        elif (a.shape, a.dtype) != (b.shape, b.dtype):
            yield f"tensor {name}: {a.dtype}{list(a.shape)} became {b.dtype}{list(b.shape)}"
        elif changed := np.count_nonzero(a != b):
            largest = np.abs(a.astype(float) - b).max()
            yield f"tensor {name}: {changed} of {a.size} values differ, by up to {largest:g}"
