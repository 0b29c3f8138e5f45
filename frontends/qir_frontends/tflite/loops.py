"""WHILE, as converters write a recurrent layer that TFLite has no operator for.

Such a loop carries counters, a sequence that it reads a row of, states, and a list that it writes a
row of. Counters are run at import. What the indexing does is found by running it on numbered rows.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from qir.errors import UnsupportedError
from qir.ir import Array
from qir_frontends.builder import Builder, Const, Value, movement, recurrent
from qir_frontends.tflite.model import Operator, Subgraph, TensorInfo

# From a builder, operators and the values that they start from, to those and all that follow.
Run: TypeAlias = Callable[
    [Builder, Iterable[Operator], Mapping[TensorInfo, Value]], dict[TensorInfo, Value]
]

MAX_STEPS = 2**16
_NOT_A_LAYER = "only a loop that is a float recurrent layer over one sequence is covered"


class Loop:
    def __init__(
        self, b: Builder, run: Run, condition: Subgraph, body: Subgraph, operands: Sequence[Value]
    ) -> None:
        self._b, self._run, self._condition, self._body = b, run, condition, body
        self._first = dict(zip(body.inputs, operands, strict=True))
        self._next = dict(zip(body.inputs, body.outputs, strict=True))
        constants = {x: value for x, value in self._first.items() if isinstance(value, Const)}
        self._fixed = {x: value for x, value in constants.items() if self._next[x] is x}
        self._counters = [x for x in constants if x.dtype and not x.grid and x not in self._fixed]
        self._counting = _following(body, [*self._counters, *self._fixed])

    def results(self) -> list[Value]:
        """The last value of each tensor that the loop carries."""
        counts, last = self._counted()
        timed = {x for op in self._counting for x in op.outputs} | {*self._counters}
        timed -= {x for op in _following(self._body, self._fixed) for x in op.outputs}
        indexing = [
            op for op in self._body.operators if op not in self._counting and timed & {*op.inputs}
        ]
        reads = [op for op in indexing if self._next.get(op.inputs[0]) is op.inputs[0]]  # type: ignore[arg-type]
        computing = [op for op in self._body.operators if op not in indexing]
        changing = [x for x in self._first if self._next[x] is not x and x not in self._counters]
        states = [x for x in changing if any(x in op.inputs for op in computing)]
        is_plain = all(len(x.shape) == 2 and not x.dtype for x in states)
        if len(reads) != 1 or not (counts and states and is_plain):
            raise UnsupportedError(_NOT_A_LAYER)
        (sequence, *_), (row,) = reads[0].inputs, reads[0].outputs
        assert sequence
        self._check_rows(counts, sequence, row)
        lists = {x: self._listed(counts, x, states) for x in changing if x not in states}
        if len(stacked := {state for state, is_whole in lists.values() if is_whole}) > 1:
            raise UnsupportedError(_NOT_A_LAYER)
        states.sort(key=lambda x: x not in stacked)  # the first is the layer's result

        def cell(b: Builder, x: Value, given: Sequence[Value]) -> list[Value]:
            known: dict[TensorInfo, Value] = {**self._fixed, row: movement.reshape(x, row.shape)}
            known |= zip(states, given, strict=True)
            return self._values(b, [self._next[state] for state in states], known)

        x = movement.reshape(self._first[sequence], (len(counts), -1, row.shape[-1]))
        y, finals = recurrent.scan(self._b, cell, x, [self._first[state] for state in states])
        found = {**self._first, **last, **dict(zip(states, finals, strict=True))}
        for x_list, (state, is_whole) in lists.items():
            found[x_list] = movement.reshape(y if is_whole else found[state], found[x_list].shape)
        return list(found.values())

    def _counted(self) -> tuple[list[dict[TensorInfo, Value]], dict[TensorInfo, Value]]:
        """All that the counters give in each step, and their own last values."""
        names = dict(zip(self._first, self._condition.inputs, strict=True))
        now: dict[TensorInfo, Value] = {x: self._first[x] for x in (*self._counters, *self._fixed)}
        test = _following(self._condition, map(names.__getitem__, now))
        counts: list[dict[TensorInfo, Value]] = []
        while len(counts) <= MAX_STEPS:
            known = self._run(self._b, test, {names[x]: value for x, value in now.items()})
            if not isinstance(going := known.get(self._condition.outputs[0]), Const):
                raise UnsupportedError(
                    "its condition depends on the data, and a program does the same work for "
                    "every input"
                )
            if not going.array.all():
                return counts, now
            counts.append(self._run(self._b, self._counting, now))
            if not all(self._next[x] in counts[-1] for x in now):
                raise UnsupportedError("its count depends on the data")
            now = {x: counts[-1][self._next[x]] for x in now}
        raise UnsupportedError(f"it repeats past the limit of {MAX_STEPS} steps")

    def _check_rows(
        self, counts: list[dict[TensorInfo, Value]], sequence: TensorInfo, row: TensorInfo
    ) -> None:
        """Make sure that indices move evenly, so that a few steps stand for all, and that step `i`
        reads row `i`."""
        indices = [x for x in counts[0] if x.dtype and x not in self._fixed]
        paths = (np.array([_array(step[x]) for step in counts], np.int64) for x in indices)
        numbered = _numbered(self._first[sequence].shape)
        if len(numbered) != len(counts) or any(np.diff(path, 2, 0).any() for path in paths):
            raise UnsupportedError(_NOT_A_LAYER)
        for i in _some(counts):
            (read,) = self._values(self._b, [row], counts[i] | {sequence: Const(numbered)})
            if not np.array_equal(_array(read).ravel(), numbered[i].ravel()):
                raise UnsupportedError(_NOT_A_LAYER)

    def _listed(
        self, counts: list[dict[TensorInfo, Value]], x: TensorInfo, states: list[TensorInfo]
    ) -> tuple[TensorInfo, bool]:
        """The state that the list `x` collects, and whether of every step or only of the last."""
        old = _numbered(self._first[x].shape)
        new = {state: -1 - _numbered(state.shape) - i * old.size for i, state in enumerate(states)}
        given = {self._next[state]: Const(array) for state, array in new.items()} | {x: Const(old)}
        written = {
            i: _array(self._values(self._b, [self._next[x]], counts[i] | given)[0])
            for i in _some(counts)
        }

        def holds(array: Array, i: int, state: TensorInfo) -> bool:
            rows = [*old[:i], new[state], *old[i + 1 :]] if len(old) > 1 else [new[state]]
            return np.array_equal(array.ravel(), np.concatenate(rows, None))

        for state in states:
            if len(old) in (1, len(counts)) and all(holds(y, i, state) for i, y in written.items()):
                return state, len(old) > 1
        raise UnsupportedError(_NOT_A_LAYER)

    def _values(
        self, b: Builder, wanted: list[TensorInfo], known: Mapping[TensorInfo, Value]
    ) -> list[Value]:
        operators, pending = [], {x for x in wanted if x not in known}
        for operator in reversed(self._body.operators):
            if not pending.isdisjoint(operator.outputs):
                operators.append(operator)
                pending.update(x for x in operator.inputs if x and x not in known)
        if not pending.isdisjoint(self._first):
            raise UnsupportedError(_NOT_A_LAYER)
        values = self._run(b, operators[::-1], known)
        return [values[x] for x in wanted]


def _following(graph: Subgraph, sources: Iterable[TensorInfo]) -> list[Operator]:
    """The operators that need nothing but `sources` and constants."""
    known, found = set(sources), []
    for operator in graph.operators:
        if all(x in known or x.is_constant for x in operator.inputs if x):
            found.append(operator)
            known.update(operator.outputs)
    return found


def _some(steps: Sequence[object]) -> set[int]:
    return {0, len(steps) // 2, len(steps) - 1}


def _numbered(shape: tuple[int, ...]) -> Array:
    return np.arange(np.prod(shape, dtype=int), dtype=np.float64).reshape(shape)


def _array(value: Value) -> Array:
    assert isinstance(value, Const)
    return value.array
