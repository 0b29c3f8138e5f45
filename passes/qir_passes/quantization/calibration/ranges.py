"""Gives each placed activation quantizer its type, step and zero point."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from qir import Context
from qir.data import Dataset
from qir.ir import Array, Evaluator, Floats, Form, Graph, Node, Rounding, ancestry, input_values
from qir.ops import Concat, Input, Max, MaxPool, Quantize
from qir.quantization import Calibrator, Observed, corrected, original
from qir_passes.quantization.calibration.balance import widening
from qir_passes.quantization.calibration.lattice import declared_lattice, observed_lattice
from qir_passes.quantization.calibration.limits import MASKED, mask_floor, useful_range
from qir_passes.quantization.calibration.statistics import Statistics
from qir_passes.quantization.calibration.watcher import Binning, Watcher
from qir_passes.quantization.calibration.widths import AMPLE_BITS, is_too_narrow, with_fewest_steps
from qir_passes.quantization.grids import Grid, covering
from qir_passes.quantization.placement import joined_by_moves
from qir_passes.quantization.sensitivity import operand_gains
from qir_passes.quantization.sites import Site

_SAMPLED_ELEMENTS = 1 << 15  # how much of the data is searched for a lattice or for a mask
_WIDTHS = (16, 32)  # that a tensor is widened to: a device stores nothing in between more cheaply
_TRADED_BITS = 12  # a tensor is wide because its noise matters, so `balance` may not spend the rest
_UNLIKE = 4  # a column that varies this many times less than the others is a quantity of its own


class Ranges:
    """The statistics of `reference`, a float graph, and the grids that follow from them."""

    def __init__(
        self, reference: Graph, watched: Sequence[Node], data: Dataset, context: Context
    ) -> None:
        self._data, self._nodes = data, dict(reference.named)
        self._create = cache(partial(context.registry.create, "calibrator"))
        self._watcher = Watcher(reference, [x.name for x in watched], self._data, context)
        self._statistics = self._watcher.statistics()
        self._offsets: dict[Node, Floats] = {}

    def _of(self, node: Node) -> Statistics:
        """Of a watched node, or of the one that a quantizer reads."""
        return self._statistics[original(node).name]

    def mean(self, node: Node) -> Array:
        return self._of(node).mean

    def scales(self, site: Site) -> Floats:
        """For each channel of a site in the tail, what its noise is judged against."""
        statistics = self._of(site.node)
        deviation = np.sqrt(statistics.variance)
        pooled = np.sqrt(statistics.variance.mean()) or statistics.magnitude(False)[0] or 1.0
        own = np.minimum(_UNLIKE * deviation, pooled) * (site.logits is None)
        return np.asarray(np.where(own > 0, own, pooled))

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
        self._graph, self._gains, self._weight_bits = graph, gains, weight_bits
        self._histograms = self._watcher.histograms(b for b in map(self._binning, sites) if b.bins)
        joined, alone = joined_by_moves(graph), {site: self._fitted(site) for site in sites}
        parts = defaultdict(list)
        for site in sites:
            if not (site.in_tail or site.line):
                parts[joined[site.node]].append(site)
        for family in parts.values():
            if len(family) > 1 and max(alone[site][0].bits for site in family) > 8:
                alone |= zip(family, self._at_one_width([alone[x] for x in family]), strict=True)
        for node in graph.nodes:
            if isinstance(node.op, Concat) and not node.is_float and node in self._gains:
                self._even_out(node, alone)
        for family in _tied(joined, sites):
            fitted = [alone[site] for site in family]
            widest = max((site for site, _ in fitted), key=lambda site: site.bits)
            lows, highs = np.stack(np.broadcast_arrays(*(ends for _, ends in fitted)), 1)
            scheme = widest.scheme
            grid = covering(lows.min(0), highs.max(0), widest.bits, scheme.symmetric, scheme.pow2)
            if len(family) > 1 or not self._keep_lattice(widest, grid):
                for site in family:
                    _set_grid(graph, site.node, grid, "half_up")

    def _fitted(self, site: Site) -> tuple[Site, Floats]:
        """The site at the least width that serves, and the ends of its range, [2, groups]."""
        x = original(site.node)
        statistics, gain = self._of(x), self._gains[site.node]
        widths = (*_WIDTHS, site.widest) if site.in_stream else _WIDTHS
        for bits in (site.bits, *(bits for bits in widths if site.bits < bits <= site.widest)):
            site = _widened(site, bits) if bits > site.bits else site
            ends = self._calibrated(site)
            if declared := _declared_range(site):
                ends = np.array([[min(declared[0], ends.min())], [max(declared[1], ends.max())]])
            if site.prefers_one_step:
                ends = with_fewest_steps(site, ends, statistics.variance, gain)
            if not is_too_narrow(site, ends, statistics, gain):
                break
        mixing, span = self._weight_bits, ends[1] - ends[0]
        readers = {r: mixing[r] for r in self._graph.readers(site.node) if r in mixing}
        if site.scheme.balance and readers and span.size > 1 and span.any():
            bits = min(site.bits, _TRADED_BITS) if site.bits >= _WIDTHS[0] else site.bits
            ends *= widening(span, statistics.variance, bits, readers, self._gains, gain)
            ends = np.clip(ends, *self._useful(site))
        return site, ends

    def _at_one_width(self, parts: list[tuple[Site, Floats]]) -> list[tuple[Site, Floats]]:
        bits = max(site.bits for site, _ in parts)
        return [
            self._fitted(_widened(site, bits)) if site.bits < bits <= site.widest else (site, ends)
            for site, ends in parts
        ]

    def _even_out(self, concat: Node, fitted: dict[Site, tuple[Site, Floats]]) -> None:
        """Give the wide parts of a concatenation like noise. The weights that absorb their steps
        would round to nothing for a part that is far finer than another."""
        sites = {site.node: site for site in fitted if not (site.in_tail or site.line)}
        noise = {}
        # Only gains within one tensor compare, so these are the concatenation's and not the parts'.
        for x, gain in zip(
            concat.variables, operand_gains(concat, self._gains[concat]), strict=True
        ):
            while x not in sites and x.op.form is Form.SELECT and len(x.variables) == 1:
                (x,) = x.variables
            if x in sites:
                site, ends = fitted[sites[x]]
                power = ((ends[1] - ends[0]) / 2.0**site.bits) ** 2
                noise[sites[x]] = np.mean(
                    (gain if gain.size == power.size else gain.mean()) * power
                )
        for part, own in noise.items():
            site, ends = fitted[part]
            if own and site.bits >= 16:
                fitted[part] = site, ends * np.sqrt(max(noise.values()) / own)

    def _calibrated(self, site: Site) -> Floats:
        calibrator, useful = self._calibrator(site), self._useful(site)
        ends = np.array(calibrator.range(self._observed(site).within(*useful), 2**site.bits), float)
        ends = ends.reshape(2, -1)
        if ends.shape[1] > 1 and not calibrator.bins:
            # A channel's margin rests on few samples, and never need pass the whole tensor's.
            x = judged(self._graph, site)
            pooled = self._of(x).observed(False, self._gains[x]).within(*useful)
            ends = np.clip(ends, *calibrator.range(pooled, 2**site.bits))
        if site.final and site.bits >= _WIDTHS[0] and np.isfinite(useful).all():
            ends = np.reshape(useful, (2, 1))  # such as a score that calibration never saw rise
        return np.asarray(np.clip(ends * site.scheme.headroom, *useful))

    def _useful(self, site: Site) -> tuple[float, float]:
        lo, hi = useful_range(self._graph, site.node)
        if site.logits and self._of(site.node).observed(False, np.ones(1)).lo < MASKED:
            own, logits = map(self._first_samples, (site.node, site.logits))
            lo = max(lo, mask_floor(own, logits))
        return lo, hi

    def _calibrator(self, site: Site) -> Calibrator:
        default = "holdout" if site.bits >= AMPLE_BITS else "weighted"
        calibrator: Calibrator = self._create(site.scheme.calibrator or default)
        return calibrator

    def _binning(self, site: Site) -> Binning:
        x, calibrator = judged(self._graph, site), self._calibrator(site)
        if site.scheme.activation_steps == "channel":
            return Binning(x.name, True, calibrator.bins // 8, None)
        weighs = calibrator.weighs_channels and self._gains[x].any()
        return Binning(x.name, False, calibrator.bins, tuple(self._gains[x]) if weighs else None)

    def _observed(self, site: Site) -> Observed:
        x, binning = judged(self._graph, site), self._binning(site)
        seen = self._of(x).observed(binning.per_channel, self._gains[x])
        return replace(seen, histogram=self._histograms.get(binning))

    def _keep_lattice(self, site: Site, plain: Grid) -> bool:
        """Give the site the grid of the integers that its operand was made from, if it was, and
        if that errs less than the `plain` grid."""
        graph, scheme = self._graph, site.scheme
        if not site.before_weights or scheme.pow2 or scheme.headroom != 1 or _declared_range(site):
            return False
        seen = self._observed(site)
        declared = declared_lattice(self._nodes[original(site.node).name], len(seen.gain))
        if declared is None and scheme.calibrator:
            return False
        lattice = declared or observed_lattice(self._first_samples(site.node), seen)
        found = lattice and lattice.grid(site.bits, scheme.symmetric)
        if not (found and found.beats(plain, graph, site.node, scheme.correct_bias)):
            return False
        _set_grid(graph, site.node, found.grid, "half_up" if declared else found.rounding)
        self._offsets[site.node] = found.offset
        if declared and found.offset.any():  # exactly on the grid, so that nothing is rescaled
            graph.update(site.node, inputs=[corrected(graph, site.node, found.offset.squeeze())])
        return True

    def _first_samples(self, node: Node) -> Array:
        x = self._nodes[original(node).name]
        count = min(len(self._data), -(-_SAMPLED_ELEMENTS // x.type.size))
        batch, nodes = self._data.read(np.arange(count)).x, ancestry([x])
        return x.type.real(Evaluator(nodes).run(input_values(nodes, batch), [x])[0])


def judged(graph: Graph, site: Site) -> Node:
    """The tensor whose values choose the site's range. Clipping that is rare before a max-pool is
    common after it, so few bits are fitted to what the pool keeps."""
    x, reader = original(site.node), graph.sole_reader(site.node)
    if site.bits < AMPLE_BITS and reader and isinstance(reader.op, MaxPool | Max):
        return reader
    return x


def _widened(site: Site, bits: int) -> Site:
    return replace(site, bits=bits, scheme=replace(site.scheme, calibrator=None))


def _declared_range(site: Site) -> tuple[float, float] | None:
    return site.entry.op.range if site.entry and isinstance(site.entry.op, Input) else None


def _tied(joined: Mapping[Node, Node], sites: Sequence[Site]) -> list[list[Site]]:
    """The sites, in groups that share a grid."""
    families: dict[Node | Site, list[Site]] = {}
    for site in sites:
        key = joined[site.node] if site.scheme.ties_concatenations else site.line or site
        families.setdefault(key, []).append(site)
    return list(families.values())


def _set_grid(graph: Graph, quantizer: Node, grid: Grid, rounding: Rounding) -> None:
    op, step, zero = Quantize(rounding=rounding), grid.step.squeeze(), grid.zero.squeeze()
    graph.update(quantizer, op, dtype=grid.dtype, step=step, zero=zero)
