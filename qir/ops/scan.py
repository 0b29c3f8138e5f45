"""A loop over a sequence: what every recurrent layer is."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from qir.ir import (
    F32,
    Array,
    Bounds,
    Evaluator,
    Form,
    Graph,
    Kernel,
    Node,
    Op,
    Precision,
    Stage,
    TensorType,
    require,
    verify,
)
from qir.ir.sources import Input, State

# Kept apart from the op, which must stay data that can be saved and pickled.
_EVALUATORS: WeakKeyDictionary[Graph, dict[Precision, Evaluator]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs `body`, a graph with state, once for each row of its sequences: from the last, if
    `reverse`.

    The operand for a state is its first value; any other is a sequence, with time as its first
    axis. The result is the body's output `result` at every step or, if that output is a state's
    next value, after the last. Nodes with one body and the same operands are one loop.
    """

    name = "scan"
    letter = "O"
    has_own_grid = True
    operands = "one for each input of the body"

    body: Graph  # never edited: a pass gives the node a changed copy
    result: str
    reverse: bool = False

    @property
    def is_final(self) -> bool:
        """Whether the result is that of the last step alone."""
        return self.result not in self.body.data_outputs

    def steps(self, node: Node) -> int:
        return node.inputs[self.body.inputs.index(self.body.data_inputs[0])].shape[0]

    def loop_of(self, node: Node) -> object:
        """A key that the nodes of one loop share."""
        return self.body, self.reverse, node.inputs

    def infer(self, *operands: TensorType) -> TensorType:
        body = self.body
        require(len(operands) == len(body.inputs), f"its body has {len(body.inputs)} inputs")
        require(self.result in body.outputs, f"its body has no output {self.result!r}")
        lengths: set[int] = set()
        for x, operand in zip(body.inputs, operands, strict=True):
            time = () if isinstance(x.op, State) else operand.shape[:1] or (0,)
            require(operand.shape == time + x.shape, f"{operand} does not fit its body's {x}")
            lengths.update(time)
        require(len(lengths) == 1, "it needs a sequence, and all its sequences one length")
        return TensorType(F32, (() if self.is_final else (*lengths,)) + self._result.shape)

    @property
    def _result(self) -> Node:
        return self.body.outputs[self.result]

    def check(self, node: Node) -> None:
        verify(self.body)

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        return tuple(0 if isinstance(x.op, State) else None for x in self.body.inputs)

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return tuple(range(len(node.inputs[0].shape) - 1))  # the body takes a step per channel

    def keeps_channels(self, node: Node) -> bool:
        return False

    def compute(self, *operands: Array) -> Array:
        precision = np.result_type(*operands).type
        return self._result.type.real(self._loop(precision, *self.admitted(operands)), precision)

    def admitted(self, reals: Iterable[Array]) -> list[Array]:
        """Real operands as values of the body's inputs."""
        return list(map(_admitted, self.body.inputs, reals))

    def run(
        self, precision: Precision, *operands: Array
    ) -> Iterator[tuple[dict[Node, Array], Array]]:
        """For each step in turn, the values of the body's inputs and of `result`."""
        body, state = self.body, self.body.state
        evaluators = _EVALUATORS.setdefault(body, {})
        if precision not in evaluators:
            evaluators[precision] = Evaluator(body.live_nodes, precision)
        evaluator, wanted = evaluators[precision], [self._result, *state.values()]
        given = dict(zip(body.inputs, operands, strict=True))
        values = {x: given.pop(x) for x in state}
        for step in range(given[body.data_inputs[0]].shape[1])[:: -1 if self.reverse else 1]:
            values |= {x: sequence[:, step] for x, sequence in given.items()}
            result, *following = evaluator.run(values, wanted)
            yield dict(values), result
            for (x, source), y in zip(state.items(), following, strict=True):
                is_alike = x.type == source.type
                values[x] = y if is_alike else _admitted(x, source.type.real(y, precision))

    def _loop(self, precision: Precision, *operands: Array) -> Array:
        results = (result for _, result in self.run(precision, *operands))
        if self.is_final:
            return deque(results, 1)[0]
        return np.stack(np.broadcast_arrays(*results)[:: -1 if self.reverse else 1], 1)


def _admitted(x: Node, reals: Array) -> Array:
    assert isinstance(x.op, Input)
    return reals if x.is_float else x.op.admit(x, reals)


@dataclass(frozen=True, eq=False)
class IntScan(Scan):
    """A `scan` whose body is an integer program. Operands and result have the types of the
    body's inputs and output."""

    name = "int_scan"
    form = Form.INTEGER

    def check(self, node: Node) -> None:
        super().check(node)
        require(self.body.stage is Stage.INTEGER, "its body must be an integer program")
        pairs = zip((*node.inputs, node), (*self.body.inputs, self._result), strict=True)
        for outer, inner in pairs:
            wanted = inner.type.with_shape(outer.shape)
            require(outer.type == wanted, f"{outer} needs the type, step and zero of {inner}")

    def kernel(self, node: Node) -> Kernel:
        return partial(self._loop, np.float32)

    def bounds(self, node: Node) -> Bounds:
        return self._result.bounds
