"""The files in a folder of data, and the classes that its subfolders give them."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qir.errors import DataError, unknown
from qir.ir import Graph, Ints


def files_in(root: Path) -> list[Path]:
    """Every file below `root` that is not hidden, in the order of their paths."""
    found, pending, seen = [], [root], set()
    while pending:
        if (folder := pending.pop()).resolve() not in seen:  # links can form a loop
            seen.add(folder.resolve())
            entries = _visible(folder)
            pending += [entry for entry in entries if entry.is_dir()]
            found += [entry for entry in entries if entry.is_file()]
    return sorted(found)


def classes_of(
    root: Path, files: Sequence[Path], names: Sequence[str], graph: Graph
) -> Ints | None:
    """The class of each file, if all lie in subfolders of `root`.

    A subfolder is the class of that name among `names`, or of that number. Without `names`, folders
    that are no numbers count from 0 in sorted order, if there is one for each class of `graph`.
    """
    if any(root in (file, file.parent) for file in files):
        return None
    own = [file.relative_to(root).parts[0] for file in files]
    folders = [entry.name for entry in _visible(root) if entry.is_dir()]
    if names:
        classes = {folder: class_number(folder, names, f"in {root}") for folder in set(own)}
    elif all(map(_is_number, folders)):
        classes = {folder: int(folder) for folder in folders}
    elif len(folders) in (_class_counts(graph) or {len(folders)}):
        classes = {folder: number for number, folder in enumerate(folders)}
    else:  # a class that is missing would shift all those after it
        return None
    return np.array([classes[folder] for folder in own], np.int64)


def _class_counts(graph: Graph) -> set[int]:
    """Of the outputs that are lists. One score can tell two classes apart."""
    outputs = graph.data_outputs.values()
    return {max(x.type.size, 2) for x in outputs if x.type.size == max(x.shape, default=1)}


def class_number(text: str, names: Sequence[str], where: str) -> int:
    if (number := position_of(text, names)) is not None:
        return number
    if _is_number(text):
        return int(text)
    raise DataError(f"{where}: {unknown('class', text, names)}")


def position_of(name: str, names: Sequence[str]) -> int | None:
    """Where `name` is among `names`: as it stands, or else but for case, spaces and the way that
    its accents are encoded."""
    if name in names:
        return names.index(name)
    plain = [_plain(each) for each in names]
    return plain.index(_plain(name)) if _plain(name) in plain else None


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def _visible(folder: Path) -> list[Path]:
    try:
        # `~$` starts the lock file that a spreadsheet keeps beside an open document.
        return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "~$")))
    except OSError as error:
        raise DataError(f"cannot read {folder}: {error.strerror}") from None
