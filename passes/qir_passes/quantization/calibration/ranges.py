"""Gives each placed activation quantizer its type, step and zero point."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from qir import Context
from qir.data import Dataset
from qir.ir import Array, Evaluator, Floats, Form, Graph, Node, Rounding, ancestry, input_values
from qir.ops import Input, Max, MaxPool, Pad, Quantize
from qir.quantization import Calibrator, Observed, corrected, original
from qir_passes.quantization.batch_norm import has_float_weights
from qir_passes.quantization.calibration.balance import widening
from qir_passes.quantization.calibration.lattice import declared_lattice, observed_lattice
from qir_passes.quantization.calibration.limits import useful_range
from qir_passes.quantization.calibration.watcher import Binning, Watcher
from qir_passes.quantization.grids import Grid, covering
from qir_passes.quantization.placement import Site, joined_by_moves
from qir_passes.quantization.scheme import Scheme

_LATTICE_ELEMENTS = 1 << 15  # how much of the data is searched for a lattice
# Firmware wants one step for an input, so it gets that unless its noise grows this many times.
_ENTRY_NOISE = 16
_MOSTLY_UNUSED = 2  # a declared range this many times what the samples need takes 16 bits
_PADDED_SHARE = 0.25  # about this much of a filter lies on the padding, at a border
_AMPLE_BITS = 7  # with fewer, it pays to clip values that were seen


class Ranges:
    """The statistics of `reference`, a float graph, and the grids that follow from them."""

    def __init__(
        self, reference: Graph, watched: Sequence[Node], data: Dataset, context: Context
    ) -> None:
        self._context, self._data = context, data
        self._nodes = {node.name: node for node in reference.nodes}
        self._watcher = Watcher(reference, [x.name for x in watched], self._data, context)
        self._statistics = self._watcher.statistics()
        self._offsets: dict[Node, Floats] = {}

    def mean(self, node: Node) -> Array:
        """The mean sample of a watched node, or of the one that a quantizer reads."""
        return self._statistics[original(node).name].mean

    def magnitude(self, node: Node) -> float:
        return float(self._statistics[original(node).name].magnitude(per_channel=False)[0])

    def offset(self, node: Node) -> Array:
        """What the quantizer `node` is known to add to every element."""
        return np.asarray(self._offsets.get(node, 0), np.float32)

    def calibrate(
        self,
        graph: Graph,
        sites: Sequence[Site],
        gains: Mapping[Node, Floats],
        weight_bits: Mapping[Node, int],
    ) -> None:
        create = cache(partial(self._context.registry.create, "calibrator"))
        calibrators: dict[Site, Calibrator] = {
            site: create(_calibrator(site.scheme)) for site in sites
        }
        binnings = {
            site: _binning(judged(graph, site), site.scheme, calibrators[site], gains)
            for site in sites
        }
        histograms = self._watcher.histograms(b for b in binnings.values() if b.bins)

        def observed(site: Site) -> Observed:
            x, binning = judged(graph, site), binnings[site]
            seen = self._statistics[x.name].observed(binning.per_channel, gains[x])
            return replace(seen, histogram=histograms.get(binning))

        def chosen_range(site: Site) -> Floats:
            bits, useful = site.scheme.activations, useful_range(graph, site.node)
            ends = np.array(calibrators[site].range(observed(site).within(*useful), 2**bits), float)
            ends = np.clip(ends.reshape(2, -1), *useful)
            if ends.shape[1] > 1 and not calibrators[site].bins:
                # A channel's margin rests on few samples, and never need pass the whole tensor's.
                x = judged(graph, site)
                pooled = self._statistics[x.name].observed(False, gains[x]).within(*useful)
                ends = np.clip(ends, *calibrators[site].range(pooled, 2**bits))
            readers = {r: weight_bits[r] for r in graph.readers(site.node) if r in weight_bits}
            span, gain = ends[1] - ends[0], gains[original(site.node)]
            if site.entry and span.size > 1:
                whole = np.array([[ends.min()], [ends.max()]])
                if gain.sum() * np.ptp(whole) ** 2 < _ENTRY_NOISE * (gain @ span**2):
                    return whole
            if site.scheme.balance and readers and span.size > 1 and span.any():
                variance = self._statistics[original(site.node).name].variance
                ends *= widening(span, variance, bits, readers, gains, gain)
            return np.asarray(np.clip(ends, *useful))

        for family in _tied(graph, sites):
            lows, highs = np.stack([chosen_range(site) for site in family], 1)
            scheme = max((site.scheme for site in family), key=lambda s: s.activations)
            lo, hi, bits = lows.min(0), highs.max(0), scheme.activations
            if declared := [r for site in family if (r := _declared_range(site))]:
                needed = np.max(hi - lo)
                lo, hi = np.min([*declared[0], *lo])[None], np.max([*declared[0], *hi])[None]
                if bits >= _AMPLE_BITS and scheme.fuse and hi - lo > _MOSTLY_UNUSED * needed:
                    bits = 16
            grid = covering(lo, hi, bits, scheme.symmetric, scheme.pow2)
            is_free = len(family) == 1 and not declared
            if is_free and self._keep_lattice(graph, family[0], observed(family[0]), grid):
                continue
            for site in family:
                _set_grid(graph, site.node, grid, "half_up")

    def _keep_lattice(self, graph: Graph, site: Site, seen: Observed, plain: Grid) -> bool:
        """Give the site the grid of the integers that its operand was made from, if it was, and
        if that errs less than the `plain` grid."""
        if not site.before_weights or site.scheme.pow2:
            return False
        x = self._nodes[original(site.node).name]
        declared = declared_lattice(x, len(seen.gain))
        if declared is None and site.scheme.calibrator:
            return False
        lattice = declared or observed_lattice(self._first_samples(x), seen)
        if not (found := lattice and lattice.grid(site.scheme.activations, site.scheme.symmetric)):
            return False
        if _offset_share(graph, site) * np.mean(found.offset**2) > np.mean(plain.step**2) / 12:
            return False
        _set_grid(graph, site.node, found.grid, "half_up" if declared else found.rounding)
        self._offsets[site.node] = found.offset
        if declared and found.offset.any():  # exactly on the grid, so that nothing is rescaled
            graph.update(site.node, inputs=[corrected(graph, site.node, found.offset.squeeze())])
        return True

    def _first_samples(self, x: Node) -> Array:
        count = min(len(self._data), -(-_LATTICE_ELEMENTS // x.type.size))
        batch, nodes = self._data.read(np.arange(count)).x, ancestry([x])
        given = input_values(nodes, batch)
        return x.type.real(Evaluator(nodes).run(given, [x])[0])


def judged(graph: Graph, site: Site) -> Node:
    """The tensor whose values choose the site's range. Clipping that is rare before a max-pool is
    common after it, so few bits are fitted to what the pool keeps."""
    x, reader = original(site.node), graph.sole_reader(site.node)
    if site.scheme.activations < _AMPLE_BITS and reader and isinstance(reader.op, MaxPool | Max):
        return reader
    return x


def _declared_range(site: Site) -> tuple[float, float] | None:
    return site.entry.op.range if site.entry and isinstance(site.entry.op, Input) else None


def _offset_share(graph: Graph, site: Site) -> float:
    """How much of the power of an offset in the site's values no bias can take up."""
    pending, share = graph.readers(site.node), 0.0
    while pending:
        reader = pending.pop()
        if reader.op.form is Form.SELECT and not graph.is_output(reader):
            pending += graph.readers(reader)
        elif not (has_float_weights(reader) and site.scheme.correct_bias):
            return 1
        if isinstance(reader.op, Pad) or any(getattr(reader.op, "pads", ())):
            share = _PADDED_SHARE
    return share


def _calibrator(scheme: Scheme) -> str:
    return scheme.calibrator or ("holdout" if scheme.activations >= _AMPLE_BITS else "weighted")


def _tied(graph: Graph, sites: Sequence[Site]) -> list[list[Site]]:
    """The sites, in groups that share a grid."""
    joined = joined_by_moves(graph)
    families: dict[Node | Site, list[Site]] = {}
    for site in sites:
        key = joined[site.node] if site.scheme.ties_concatenations else site
        families.setdefault(key, []).append(site)
    return list(families.values())


def _binning(
    x: Node, scheme: Scheme, calibrator: Calibrator, gains: Mapping[Node, Floats]
) -> Binning:
    per_channel = scheme.activation_steps == "channel" and x.type.channels > 1
    if per_channel:
        return Binning(x.name, True, calibrator.bins // 8, None)
    weighs = calibrator.weighs_channels and gains[x].any()
    return Binning(x.name, False, calibrator.bins, tuple(gains[x]) if weighs else None)


def _set_grid(graph: Graph, quantizer: Node, grid: Grid, rounding: Rounding) -> None:
    op, step, zero = Quantize(rounding=rounding), grid.step.squeeze(), grid.zero.squeeze()
    graph.update(quantizer, op, dtype=grid.dtype, step=step, zero=zero)
