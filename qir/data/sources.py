"""Every kind of data that users can give, as a `Dataset`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import product
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from qir.data.dataset import Batch, Dataset, Joined
from qir.data.fitting import as_array, by_input, by_sample, common_length, fitted, labels, reals
from qir.data.indices import check_indices, checked_lookups
from qir.data.media import open_media
from qir.data.reading import Reading
from qir.data.stored import Spool, StoredArray, npz_names, open_npy, open_npz
from qir.data.windows import WindowedDataset
from qir.errors import DataError
from qir.files import protect
from qir.ir import Array, Graph, Ints, Node

_SCAN_ELEMENTS = 1 << 19

Lenience = AbstractContextManager[None]  # around the reading of labels


def open_data(
    source: Any, graph: Graph, origin: str = "the data", *, strict_labels: bool = True
) -> Dataset:
    """`source` as samples for the inputs of `graph`. `origin` is what messages call it. For a
    model with state, it is one recording, or a list or a folder of them.

    Without `strict_labels`, labels that cannot be read, such as text or boxes, are left out.
    """
    lenience = nullcontext() if strict_labels else suppress(DataError)
    if isinstance(source, Dataset):
        return source
    data = _open_all(source, graph, origin, lenience)
    if lookups := checked_lookups(graph):
        size = max(1, _SCAN_ELEMENTS // max(node.type.size for node in graph.inputs))
        for i, batch in enumerate(data.batches(size)):
            check_indices(lookups, batch.x, i * size, origin)
    return data


def _open_all(source: Any, graph: Graph, origin: str, lenience: Lenience) -> Dataset:
    reading = Reading.recorded(graph)
    if not (graph.state or _are_paths(source)):
        return _open(source, graph, origin, lenience, reading)
    parts = []
    for part, name in _recordings(source, origin) if graph.state else product(source, [origin]):
        parts.append(_open(part, graph, name, lenience, reading))
        reading = parts[-1].reading or reading  # so that all have one sample rate, for one
    if not parts:
        raise DataError(f"{origin} is empty, but the model needs a recording")
    if all(len(part) == 1 for part in parts):  # the steps of one recording, given one by one
        parts = [Joined(parts, recordings=False)]
    return Joined(parts, recordings=bool(graph.state))


def _are_paths(source: Any) -> bool:
    is_list = isinstance(source, list | tuple) and len(source) > 0
    return is_list and all(isinstance(item, str | os.PathLike) for item in source)


def _recordings(source: Any, origin: str) -> Iterator[tuple[Any, str]]:
    """Each recording, and what messages call it."""
    if isinstance(source, str | os.PathLike):
        files = sorted(Path(source).glob("[!.]*.[nN][pP][yYzZ]")) if Path(source).is_dir() else ()
        yield from product(files or [Path(source)], [origin])
    elif _are_paths(source):
        for path in source:
            yield from _recordings(path, origin)
    elif (
        isinstance(source, tuple | Mapping) or _is_array(source) or not isinstance(source, Iterable)
    ):
        yield source, origin
    else:
        for number, item in enumerate(source):
            is_pair = isinstance(item, list) and not _is_array(item)  # as a DataLoader gives them
            yield tuple(item) if is_pair else item, f"recording {number} of {origin}"


def _open(source: Any, graph: Graph, origin: str, lenience: Lenience, reading: Reading) -> Dataset:
    inputs = graph.data_inputs
    if isinstance(source, str | os.PathLike):
        return _from_path(Path(source), graph, lenience, reading)
    if isinstance(source, tuple | Mapping) or _is_array(source):
        x, y = _split(source, inputs, origin)
        data = _Arrays(inputs, x, origin)
        with lenience:
            data.label(y)
        return data
    if isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        return _from_batches(source, inputs, origin, lenience)
    raise DataError(f"{origin} must be a path, arrays or batches, not {type(source).__name__}")


class _Arrays(Dataset):
    """Arrays in their own type and layout, converted a batch at a time."""

    def __init__(self, inputs: Sequence[Node], x: Sequence[Any], origin: str) -> None:
        self._origin = origin
        self._views = {node: _viewer(each, origin) for node, each in zip(inputs, x, strict=True)}
        self._count = common_length({n.name: self._batch(n) for n in inputs}, origin)
        self._y: Array | None = None
        self.labelled = False
        self.element_types = {node.name: self._batch(node).dtype for node in inputs}
        # Bad values are found now, whichever samples a pass goes on to read.
        if any(self._batch(node).dtype.kind == "f" for node in inputs):
            for _ in self.batches(max(1, _SCAN_ELEMENTS // max(n.type.size for n in inputs))):
                pass

    def label(self, y: Any) -> None:
        if y is not None:
            given = _viewer(y, f"the labels of {self._origin}")()
            self._y, self.labelled = labels(np.array(given), len(self), self._origin), True

    def __len__(self) -> int:
        return self._count

    def read(self, indices: Ints) -> Batch:
        x = {
            node.name: reals(self._batch(node)[indices], node.name, indices, self._origin)
            for node in self._views
        }
        return Batch(x, None if self._y is None else self._y[indices])

    def element_type(self, name: str) -> np.dtype[Any]:
        return self.element_types[name]

    def _batch(self, node: Node) -> Array:
        return fitted(self._views[node](), node, self._origin)[0]


def _viewer(value: Any, origin: str) -> Callable[[], Array]:
    if isinstance(value, StoredArray):
        return value.view
    array = as_array(value, origin)
    return lambda: array


def _is_array(value: Any) -> bool:
    """Whether `value` is an array or nested lists of numbers, rather than a list of batches."""
    if not isinstance(value, list):
        return hasattr(value, "__array__")
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, Number | list)


def _keys(
    names: Iterable[str], inputs: Sequence[Node], origin: str
) -> tuple[list[str], str | None]:
    """Of the `names` of some arrays, the one for each input and the one for the labels."""
    names, wanted = list(names), [node.name for node in inputs]
    if len(wanted) == 1 and wanted[0] not in names:
        wanted = names if len(names) == 1 else ["x"]
    if not set(wanted) <= set(names):
        raise DataError(
            f"{origin} must have arrays named {', '.join(wanted)} (and y, for labels), "
            f"but has {', '.join(map(str, names)) or 'none'}"
        )
    return wanted, "y" if "y" in names and "y" not in wanted else None


def _split(item: Any, inputs: Sequence[Node], origin: str) -> tuple[list[Any], Any]:
    """The value for each input and the labels, from `x`, `(x, y)`, `(x1, x2, y)` or a dict."""
    if isinstance(item, Mapping):
        keys, label_key = _keys(item, inputs, origin)
        return [item[key] for key in keys], item[label_key] if label_key else None
    if not isinstance(item, tuple | list) or _is_array(item):
        return by_input(inputs, [item], {}), None
    if len(item) == 2 and isinstance(item[0], Mapping | tuple):
        return _split(item[0], inputs, origin)[0], item[1]
    if len(item) > len(inputs):  # what follows the labels, such as file names, is not needed
        return list(item[: len(inputs)]), item[len(inputs)]
    return by_input(inputs, item, {}), None


def _from_batches(batches: Any, inputs: Sequence[Node], origin: str, lenience: Lenience) -> Dataset:
    spools, ys = [Spool(node.shape) for node in inputs], []
    types: dict[str, np.dtype[Any]] = {}
    for number, item in enumerate(batches):
        where = f"batch {number} of {origin}"
        x, y = _split(item, inputs, where)
        found = [fitted(as_array(v, where), n, where) for n, v in zip(inputs, x, strict=True)]
        fit = {n.name: batch for n, (batch, _) in zip(inputs, found, strict=True)}
        is_batch = any(had_axis for _, had_axis in found)
        count = common_length(fit, where)
        for spool, (name, batch) in zip(spools, fit.items(), strict=True):
            spool.append(reals(batch, name, np.arange(count) + len(spool), origin))
            types[name] = np.result_type(batch.dtype, types.get(name, batch.dtype))
        if y is not None:
            with lenience:
                y = as_array(y, f"the labels of {where}")
                ys.append(by_sample(y if is_batch else y[None], count, where))
    data = _Arrays(inputs, spools, origin)
    data.element_types = types
    with lenience:
        if len({y.shape[1:] for y in ys}) > 1:
            raise DataError(f"the labels of {origin} must have one shape in every batch")
        data.label(np.concatenate(ys) if ys else None)
    return data


def _from_path(path: Path, graph: Graph, lenience: Lenience, reading: Reading) -> Dataset:
    inputs = graph.data_inputs
    suffix = "" if path.is_dir() else path.suffix.lower()
    if not path.exists():
        raise DataError(f"{path}: there is no such file or folder")
    protect(path, "the data")
    if suffix == ".npz":
        keys, label_key = _keys(npz_names(path), inputs, str(path))
        data = _Arrays(inputs, [open_npz(path, key) for key in keys], str(path))
        with lenience:
            data.label(open_npz(path, label_key) if label_key else None)
        return data
    if len(inputs) > 1:
        names = ", ".join(node.name for node in inputs)
        raise DataError(f"{path} can feed one input; give a .npz file with arrays named {names}")
    if suffix == ".npy":
        return _Arrays(inputs, [open_npy(path)], str(path))
    media = open_media(path, graph, reading)
    if graph.state and isinstance(media, WindowedDataset):  # each file is a recording
        media.steps = np.arange(len(media)) + media.locate(np.arange(len(media)))[0]
    return media
