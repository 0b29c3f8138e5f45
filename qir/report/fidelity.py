"""Measures, tensor by tensor, how far a program is from its source and which layer is to blame."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from qir.data import Dataset
from qir.data.fitting import fitted
from qir.errors import DataError
from qir.evaluation import sqnr
from qir.ir import Array, Form, Graph, Node
from qir.ir.evaluate import Evaluator
from qir.ops import Input
from qir.ops.quantizers import Saturating
from qir.pipeline.context import Reporter
from qir.report.pairing import pair, power
from qir.summary import layers_of, operations

BINS = 32
_HELD_ELEMENTS = 1 << 25  # every tensor of both graphs is held, for all the samples used
_MOST_SAMPLES = 128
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
    twins = pair(program, stored, source, truth)
    actual = {twin.node: twin.filled(stored[x], truth[twin.node]) for x, twin in twins.items()}
    ideal = _given_inputs_of_program(source, wanted, actual)

    layers, errors = {}, {}
    for node, x in stored.items():
        layers[node.name] = layer = Fidelity(_histogram(node, got[node]), _contribution(x))
        if twin := twins.get(node):
            own = twin.kept(ideal[twin.node])
            errors[node] = twin.filled(x - own, np.zeros_like(truth[twin.node]))
            layers[node.name] = replace(
                layer,
                own_sqnr=_sqnr(own, x),
                cumulative_sqnr=_sqnr(twin.kept(truth[twin.node]), x),
                clipped=_clipped(node, own),
            )

    suspects = sorted(twins, key=lambda node: layers[node.name].own_sqnr or 0)
    work = sum(count * operations(node) + _WORK_PER_LAYER for node in layers_of(source))
    traced = suspects[: max(_FEWEST_TRACED, int(_TRACED_WORK / max(work, 1)))]
    noise = {
        node: _noise_at_outputs(source, wanted, twins[node].node, errors[node])
        for node in reporter.progress(traced, "tracing errors", len(traced))
    }
    if total := sum(noise.values()):
        for node, each in noise.items():
            layers[node.name] = replace(layers[node.name], error_share=100 * each / total)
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
    return sum(power(node.type.real(y) - node.type.real(wanted[node])) for node, y in pairs)


def _as_values(node: Node, reals: Array) -> Array:
    if node.is_float:
        return reals
    whole = np.clip(np.rint(reals / node.type.step), node.bounds.lo, node.bounds.hi)
    return np.asarray(whole, np.int64)


def _sqnr(wanted: Array, got: Array) -> float:
    return sqnr(power(wanted), power(got - wanted))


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
