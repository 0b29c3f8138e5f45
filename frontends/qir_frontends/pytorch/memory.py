"""Values by name, with PyTorch's sharing: what an op does in place shows in every view."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qir.errors import UnsupportedError
from qir_frontends.builder import Builder, Const, Value, movement

# Ops whose result is their operand itself.
SAME = {"aten.alias", "aten.detach", "aten.dropout", "aten.feature_dropout", "aten.alpha_dropout"}
# Ops whose result shares memory with their operand if that is contiguous, or of the right type.
MAYBE_VIEWS = {f"aten.{op}" for op in ("reshape", "reshape_as", "flatten", "contiguous")}
CASTS = {"aten.to", "aten.type_as"}
VIEWS = {
    f"aten.{op}"
    for op in (
        *("view", "view_as", "_unsafe_view", "unflatten", "squeeze", "unsqueeze", "expand"),
        *("expand_as", "permute", "transpose", "t", "movedim", "swapaxes", "numpy_T", "mT"),
        *("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind"),
    )
}


@dataclass(frozen=True)
class _View:
    base: str
    derive: Callable[[Value], Value]
    certain: bool


_LOST = object()  # the value of a tensor that was changed in a way that cannot be followed


class Memory:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._values: dict[str, Any] = {}
        self._same: dict[str, str] = {}
        self._views: dict[str, _View] = {}
        self._derived: dict[str, list[str]] = {}

    def __getitem__(self, name: str) -> Any:
        name = self._same.get(name, name)
        stale = []
        while name not in self._values and name in self._views:
            stale.append(name)
            name = self._views[name].base
        value = self._values.get(name)
        if value is _LOST:
            raise UnsupportedError(
                "it reads a tensor that was changed in place through a view; compute a new one"
            )
        for view in reversed(stale):
            value = self._values[view] = value and self._views[view].derive(value)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def share(self, name: str, other: str) -> None:
        self._same[name] = self._same.get(other, other)

    def add_view(
        self, name: str, base: str, derive: Callable[[Value], Value], certain: bool
    ) -> None:
        base = self._same.get(base, base)
        self._views[name] = _View(base, derive, certain)
        self._derived.setdefault(base, []).append(name)

    def overwrite(self, name: str, value: Any) -> None:
        """Change a tensor in place, and with it all that share its memory."""
        name = self._same.get(name, name)
        changed = {name: value}
        while view := self._views.get(name):
            # Only a tensor that owns its memory is surely contiguous.
            followed = value is not _LOST and (view.certain or view.base not in self._views)
            value = self._written_back(view, value) if followed else _LOST
            name = view.base
            changed[name] = value
        pending = [name]
        while pending:  # the other views are derived again when they are next read
            self._values.pop(stale := pending.pop(), None)
            pending.extend(self._derived.get(stale, ()))
        self._values.update(changed)

    def _written_back(self, view: _View, value: Value | None) -> Any:
        """The base of `view`, if that is all of it, or a run along one axis, in the same order."""
        base = self[view.base]
        if base is None or value is None:
            return None
        places = np.arange(np.prod(base.shape), dtype=np.int64).reshape(base.shape)
        picked = view.derive(Const(places))
        assert isinstance(picked, Const)
        written = picked.array.ravel()
        first, last = (np.unravel_index(written[i], base.shape) for i in (0, -1))
        box = tuple(slice(lo, hi + 1) for lo, hi in zip(first, last, strict=True))
        if not np.array_equal(places[box].ravel(), written):
            return _LOST
        cut = [axis for axis, n in enumerate(places[box].shape) if n < base.shape[axis]]
        value = movement.reshape(value, places[box].shape)
        if len(cut) != 1:
            return _LOST if cut else value
        return movement.overwrite(self._b, base, value, cut[0], int(first[cut[0]]))
