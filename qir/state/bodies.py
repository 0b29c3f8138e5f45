"""The bodies of loops, as graphs with data of their own."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from qir.data import Batch, Dataset
from qir.ir import Array, Evaluator, Graph, Ints, Node, ancestry, input_values
from qir.ops import Scan

_MOST_STEPS = 8192  # of each loop, over all the samples that are taken
_FEWEST_SAMPLES = 32
_BATCH_ELEMENTS = 1 << 20


def loops(graph: Graph) -> list[list[Node[Scan]]]:
    """The nodes of each loop."""
    found: dict[object, list[Node[Scan]]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            found.setdefault(node.op.loop_of(node), []).append(node)  # type: ignore[arg-type]
    return list(found.values())


def set_body(graph: Graph, loop: list[Node[Scan]], body: Graph) -> None:
    for node in loop:
        graph.update(node, replace(node.op, body=body))


def loop_data(graph: Graph, data: Dataset) -> dict[Node, Dataset]:
    """For each node of a loop: what its body is given at each step, state included, when `graph`
    runs on some of `data`. Nothing is computed until it is read."""
    if not (firsts := {loop[0].name: loop for loop in loops(graph)}):
        return {}
    longest = max(loop[0].op.steps(loop[0]) for loop in firsts.values())
    count = min(len(data), max(_MOST_STEPS // longest, _FEWEST_SAMPLES))
    samples, twin = np.linspace(0, len(data) - 1, count).astype(np.int64), graph.copy()
    recorded = cache(lambda: _recorded(twin, list(firsts), data.subset(samples)))
    found: dict[Node, Dataset] = {}
    for name, loop in firsts.items():
        steps = _Steps(count * loop[0].op.steps(loop[0]), lambda name=name: recorded()[name])  # type: ignore[misc]
        found |= dict.fromkeys(loop, steps)
    return found


def _recorded(graph: Graph, names: list[str], data: Dataset) -> dict[str, dict[str, Array]]:
    nodes = [graph.named[name] for name in names]
    operands = list(dict.fromkeys(x for node in nodes for x in node.inputs))
    layers = ancestry(operands)
    evaluator, size = Evaluator(layers), _BATCH_ELEMENTS // max(x.type.size for x in layers)
    parts: dict[str, list[dict[str, Array]]] = {name: [] for name in names}
    for batch in data.batches(max(size, 1)):
        count = len(next(iter(batch.x.values())))
        values = evaluator.run(input_values(layers, batch.x), operands)
        reals = {
            x: np.broadcast_to(x.type.real(y), (count, *x.shape))
            for x, y in zip(operands, values, strict=True)
        }
        for node in nodes:
            assert isinstance(node.op, Scan)
            for given, _ in node.op.run(
                np.float32, *node.op.admitted(reals[x] for x in node.inputs)
            ):
                parts[node.name].append({x.name: x.type.real(y) for x, y in given.items()})
    return {
        name: {key: np.concatenate([step[key] for step in steps]) for key in steps[0]}
        for name, steps in parts.items()
    }


class _Steps(Dataset):
    labelled = False

    def __init__(self, count: int, arrays: Callable[[], dict[str, Array]]) -> None:
        self._count, self._arrays = count, arrays

    def __len__(self) -> int:
        return self._count

    def read(self, indices: Ints) -> Batch:
        return Batch({name: x[indices] for name, x in self._arrays().items()}, None)
