"""Measures, tensor by tensor, how far a program is from its source and which layer is to blame.

Passes fuse and rename layers, so each tensor that the program stores is first paired with the
tensor of the source that it stands for: its name says where to look, and its values decide.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qir.data import Dataset
from qir.data.fitting import fitted
from qir.errors import DataError
from qir.evaluation import sqnr
from qir.ir import Array, Form, Graph, Node
from qir.ir.evaluate import Evaluator
from qir.ops import Input, Linear
from qir.ops.quantizers import Saturating
from qir.pipeline.context import Reporter
from qir.summary import layers_of, operations

BINS = 32
_HELD_ELEMENTS = 1 << 26  # every tensor of both graphs is held, for all the samples used
_MOST_SAMPLES = 128
_FUSED_LAYERS = 8  # how far past its namesake a tensor's counterpart can be
# Following one layer's error to the outputs takes a run of the source. These limit the runs.
_TRACED_WORK, _WORK_PER_LAYER, _FEWEST_TRACED = 4e11, 3e6, 6


@dataclass(frozen=True)
class Fidelity:
    histogram: list[int]  # of stored values, from the least that the type holds to the greatest
    contribution: list[float]  # each channel's share of the tensor's peak magnitudes
    own_sqnr: float | None = None  # against the source's layers, given the program's own inputs
    cumulative_sqnr: float | None = None
    clipped: float | None = None  # percent of values beyond the range
    error_share: float | None = None  # percent of the output's error, of all the layers traced


@dataclass(frozen=True)
class Measurements:
    samples: int
    layers: dict[str, Fidelity]


def measure(program: Graph, source: Graph, data: Dataset, reporter: Reporter) -> Measurements:
    elements = sum(node.type.size for graph in (program, source) for node in layers_of(graph))
    count = min(len(data), _MOST_SAMPLES, max(2, _HELD_ELEMENTS // max(elements, 1)))
    # Data is often sorted by class, or cycles through the classes.
    picked = np.sort(np.random.default_rng(0).permutation(len(data))[:count])
    inputs = list(data.read(picked).x.values())
    got, wanted = _all_values(program, inputs), _all_values(source, inputs)
    stored = {node: node.type.real(x) for node, x in got.items() if _is_stored(node)}
    truth = {node: node.type.real(x) for node, x in wanted.items()}
    pairs = _pair(stored, source, truth, program)
    ideal = _given_inputs_of_program(source, wanted, {b: stored[a] for a, b in pairs.items()})

    layers = {}
    for node, x in stored.items():
        layer = Fidelity(_histogram(node, got[node]), _contribution(x))
        if twin := pairs.get(node):
            layer = replace(
                layer,
                own_sqnr=_sqnr(ideal[twin], x),
                cumulative_sqnr=_sqnr(truth[twin], x),
                clipped=_clipped(node, ideal[twin]),
            )
        layers[node.name] = layer

    suspects = sorted(pairs, key=lambda node: layers[node.name].own_sqnr or 0)
    work = sum(count * operations(node) + _WORK_PER_LAYER for node in layers_of(source))
    traced = suspects[: max(_FEWEST_TRACED, int(_TRACED_WORK / max(work, 1)))]
    noise = {
        node: _noise_at_outputs(source, wanted, pairs[node], stored[node] - ideal[pairs[node]])
        for node in reporter.progress(traced, "tracing errors", len(traced))
    }
    if total := sum(noise.values()):
        for node, power in noise.items():
            layers[node.name] = replace(layers[node.name], error_share=100 * power / total)
    return Measurements(count, layers)


def _is_stored(node: Node) -> bool:
    """Whether `node` is a rounded tensor or a float one, as opposed to an exact sum or a copy."""
    if node.op.form is Form.SOURCE:
        return True
    return node.op.form is not Form.SELECT and (node.is_float or node.op.form is not Form.EXACT)


def _all_values(graph: Graph, inputs: list[Array]) -> dict[Node, Array]:
    if len(inputs) != len(graph.inputs):
        raise DataError("the two models have different numbers of inputs")
    given = {
        node: node.op.admit(node, fitted(x, node)[0])
        for node, x in zip(graph.inputs, inputs, strict=True)
        if isinstance(node.op, Input)
    }
    return given | dict(Evaluator(layers_of(graph)).walk(given))


def _pair(
    stored: Mapping[Node, Array], source: Graph, truth: Mapping[Node, Array], program: Graph
) -> dict[Node, Node]:
    """For as many of the `stored` tensors as have one, its counterpart in `source`."""
    named = {node.name: node for node in truth}
    outputs = {node: source.outputs.get(name) for name, node in program.outputs.items()}
    chosen: dict[Node, Node] = {}
    for node, x in stored.items():
        candidates = [outputs.get(node), *_near(node.name, named, source)]
        alike = [each for each in candidates if each in truth and each and each.shape == node.shape]
        if alike:
            # Of two tensors that stand for one, the later holds the error of both.
            chosen[min(alike, key=lambda each: _power(truth[each] - x))] = node
    return {node: twin for twin, node in chosen.items()}


def _near(name: str, named: Mapping[str, Node], source: Graph) -> Iterator[Node]:
    """The source's layer that `name` derives from, and those that can have been fused into it."""
    while name and name not in named:
        name = name.rpartition(".")[0]
    node = named.get(name)
    for _ in range(_FUSED_LAYERS):
        if node is None:
            return
        yield node
        reader = source.sole_reader(node)
        node = None if reader is None or isinstance(reader.op, Linear) else reader


def _given_inputs_of_program(
    source: Graph, wanted: Mapping[Node, Array], actual: Mapping[Node, Array]
) -> dict[Node, Array]:
    """The reals at each node of `actual`, when `source` reads `actual` wherever there is one."""
    values = {node: wanted[node] for node in source.inputs}
    ideal = {}
    for node in [*source.inputs, *layers_of(source)]:
        if node.inputs:
            (values[node],) = Evaluator([node]).run({x: values[x] for x in node.variables}, [node])
        if node in actual:
            ideal[node] = node.type.real(values[node])
            values[node] = _as_values(node, actual[node])
    return ideal


def _noise_at_outputs(
    source: Graph, wanted: Mapping[Node, Array], site: Node, error: Array
) -> float:
    """The power that `error` at `site`, and no other error, has at the outputs."""
    if not error.any():
        return 0.0
    reached = {site: None}
    for node in layers_of(source):
        if any(x in reached for x in node.inputs):
            reached[node] = None
    given = {**wanted, site: _as_values(site, site.type.real(wanted[site]) + error)}
    outputs = [node for node in source.outputs.values() if node in reached]
    results = Evaluator([node for node in reached if node is not site]).run(given, outputs)
    pairs = zip(outputs, results, strict=True)
    return sum(_power(node.type.real(y) - node.type.real(wanted[node])) for node, y in pairs)


def _as_values(node: Node, reals: Array) -> Array:
    if node.is_float:
        return reals
    whole = np.clip(np.rint(reals / node.type.step), node.bounds.lo, node.bounds.hi)
    return np.asarray(whole, np.int64)


def _power(x: Array) -> float:
    return float(np.nan_to_num(np.square(x, dtype=np.float64).sum(), nan=1e300, posinf=1e300))


def _sqnr(wanted: Array, got: Array) -> float:
    return sqnr(_power(wanted), _power(got - wanted))


def _clipped(node: Node, ideal: Array) -> float | None:
    if not isinstance(node.op, Saturating):
        return None
    limits, steps = node.op.limits(node), ideal / node.type.step
    return 100 * float(np.mean((steps < limits.lo - 0.5) | (steps > limits.hi + 0.5)))


def _histogram(node: Node, values: Array) -> list[int]:
    if node.is_float:
        finite = values[np.isfinite(values)].astype(np.float64)
        return list(map(int, np.histogram(finite, BINS)[0]))
    dtype = node.type.dtype
    levels = dtype.hi - dtype.lo + 1
    bins = min(BINS, 2**dtype.bits)
    places = (node.type.stored(values).ravel().astype(np.float64) - dtype.lo) * (bins / levels)
    return list(map(int, np.bincount(places.astype(np.intp).clip(0, bins - 1), minlength=bins)))


def _contribution(x: Array) -> list[float]:
    channels = x.shape[-1] if x.ndim > 1 else 1
    peaks = np.nan_to_num(np.abs(x)).reshape(len(x), -1, channels).max(1).sum(0, np.float64)
    return list(map(float, peaks / (peaks.sum() or 1)))
