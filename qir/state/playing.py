"""Runs a model over recordings, with its state fed back."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qir.data import Batch, Dataset
from qir.data.stored import scratch_array
from qir.ir import Array, Graph, Ints
from qir.runner import Runner, first_state

_BLOCK_ELEMENTS = 1 << 21
_MOST_STREAMS = 64


class Played(NamedTuple):
    """Some steps of the data, which are at `indices`."""

    indices: Ints
    inputs: dict[str, Array]  # with the state that each step began in
    outputs: dict[str, Array]  # without the next state
    labels: Array | None


def play(
    runner: Runner, data: Dataset, fit: Callable[[Batch], dict[str, Array]] = lambda batch: batch.x
) -> Iterator[Played]:
    """Every sample of `data` once, in no set order. `fit` gives the model's inputs for a batch.

    Each stretch of consecutive steps is a stream, and streams advance side by side as a batch. One
    starts in the state that the data holds for its first step, or else from a reset.
    """
    graph = runner.graph
    steps = np.arange(len(data)) if data.steps is None else data.steps
    starts = np.flatnonzero(np.diff(steps, prepend=-2) != 1)
    lengths = np.diff(starts, append=len(data))
    longest_first = np.argsort(-lengths, kind="stable")  # so that those which end drop off the end
    size = sum(x.type.size for x in (*graph.inputs, *graph.outputs.values()))
    for streams in np.array_split(longest_first, -(-len(starts) // _MOST_STREAMS)):
        state: dict[str, Array] | None = None
        block = max(1, _BLOCK_ELEMENTS // (size * len(streams)))
        for begin in range(0, lengths[streams[0]], block):
            times = np.arange(begin, min(begin + block, lengths[streams[0]]))[:, None]
            running = times < lengths[streams]
            indices = (starts[streams] + times)[running]
            batch = data.read(indices)
            given, inputs, outputs = fit(batch), [], []
            if state is None:
                state = {k: given.get(k, x) for k, x in first_state(graph, len(streams)).items()}
            for count, end in zip(running.sum(1), running.sum(1).cumsum(), strict=True):
                inputs.append({x.name: given[x.name][end - count : end] for x in graph.data_inputs})
                inputs[-1] |= {name: x[:count] for name, x in state.items()}
                result, state = runner.step(inputs[-1])
                outputs.append(result)
            yield Played(indices, _joined(inputs), _joined(outputs), batch.y)


def _joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def with_state(data: Dataset, graph: Graph, build: Callable[[Graph], Runner]) -> Dataset:
    """`data` with the state in which `graph` meets each step. A pass can then treat the steps as
    independent samples, and the state as one more input."""
    return _WithState(data, graph.copy(), build) if graph.state else data


class _WithState(Dataset):
    def __init__(self, data: Dataset, graph: Graph, build: Callable[[Graph], Runner]) -> None:
        self._data, self._graph, self._build = data, graph, build
        self.labelled, self.steps = data.labelled, data.steps

    def __len__(self) -> int:
        return len(self._data)

    @cached_property
    def _state(self) -> dict[str, Array]:
        state = {x.name: scratch_array((len(self), *x.shape)) for x in self._graph.state}
        for played in play(self._build(self._graph), self._data):
            for name, array in state.items():
                array[played.indices] = played.inputs[name]
        return state

    def read(self, indices: Ints) -> Batch:
        x, y = self._data.read(indices)
        return Batch(x | {name: array[indices] for name, array in self._state.items()}, y)

    def element_type(self, name: str) -> np.dtype[Any]:
        return super().element_type(name) if name in self._state else self._data.element_type(name)
