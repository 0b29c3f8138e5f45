"""Running a program as native code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from qir import Runner
from qir.errors import DataError
from qir.ir import Array, Graph, Node
from qir_backends.c.state import without_state
from qir_backends.c.target import CTarget
from qir_backends.native.library import Library
from qir_backends.native.stacking import STACK, stacked


class NativeRunner(Runner):
    # Python then calls the library's own function, with no frame of its own in between.
    __slots__ = ("__call__",)

    def __init__(self, graph: Graph, target: CTarget, threads: int) -> None:
        super().__init__(graph)
        self._options = target, threads
        self.library = self._build(graph)
        # The shortcut would skip the check of indices.
        entry = super().__call__ if self.lookups else self.library.shortcut(self._call)
        self.__call__ = entry  # type: ignore[method-assign]
        self._shapes = [x.shape for x in (*graph.inputs, *graph.outputs.values())]
        # Not `cached_property`, whose lock a forked child can find held.
        self._stacked, self._tracer = cache(self._new_stacked), cache(self._new_tracer)
        self._stateless = cache(lambda: self._build(without_state(graph)))

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.library.save_state() if self.graph.state else None
        return type(self), (self.graph, *self._options), state

    def __setstate__(self, state: list[Array]) -> None:
        self.library.restore_state(state)

    def _build(self, graph: Graph, **options: Any) -> Library:
        target, threads = self._options
        return Library(graph, target.on_host(), threads, **options)

    def _call(self, /, *args: Any, **named: Any) -> Any:
        # A batch in the very form that the library takes needs no checks in Python.
        x = args[0] if len(args) == 1 and len(self._shapes) == 2 and not named else None
        if type(x) is np.ndarray and x.ndim and x.size and x.shape[1:] == self._shapes[0]:
            result = np.empty((len(x), *self._shapes[1]), np.float32)
            if self._run_reals(x, result):
                return result
        return super().__call__(*args, **named)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        call = self._stateless().fill if self.graph.state else self._run_reals
        return _through(call, self.graph.inputs, inputs, self.graph.outputs)

    def stream(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return _through(self.library.fill, self.graph.data_inputs, inputs, self.graph.data_outputs)

    def reset(self) -> None:
        self.library.reset()

    def _run_reals(self, *arrays: Array) -> bool:
        if len(arrays[0]) < STACK or not (library := self._stacked()):
            return self.library.fill(*arrays)
        if rest := len(arrays[0]) % STACK:
            whole = self._run_reals(*(x[:-rest] for x in arrays))
            return whole and self.library.fill(*(x[-rest:] for x in arrays))
        return library.fill(*arrays)

    def _new_stacked(self) -> Library | None:
        graph = stacked(self.graph)
        return self._build(graph, stack=STACK) if graph else None

    def trace(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        layers = {x.name: x for x in self.graph.live_nodes if not x.is_constant}
        return _through(self._tracer().fill, self.graph.inputs, inputs, layers, stored=True)

    def _new_tracer(self) -> Library:
        """The same graph with every layer an output, and so with nothing fused."""
        graph = without_state(self.graph)
        graph.set_outputs({x.name: x for x in graph.live_nodes if not x.is_constant})
        return self._build(graph, stored=True)


def _through(
    call: Callable[..., bool],
    nodes: Sequence[Node],
    inputs: Mapping[str, Array],
    results: Mapping[str, Node],
    *,
    stored: bool = False,
) -> dict[str, Array]:
    batches = [_plain(inputs[x.name]) for x in nodes]
    outputs = {
        name: np.empty((len(batches[0]), *x.shape), x.type.dtype.storage if stored else np.float32)
        for name, x in results.items()
    }
    if not call(*batches, *outputs.values()):
        expected = ", ".join(f"{x.name!r} of shape {list(x.shape)}" for x in nodes)
        raise DataError(f"expected batches of one length, all finite: {expected}")
    return outputs


def _plain(x: Array) -> Array:
    """The library knows float32 by the identity of its dtype, which an unpickled array lacks."""
    return np.require(x, np.float32, ["C", "A", "E"]).view(np.float32)
