"""Gives each placed activation quantizer its type, step and zero point."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from qir.data import Dataset
from qir.ir import Floats, Graph, Node
from qir.ir.evaluate import Evaluator
from qir.ir.graph import ancestry
from qir.ir.rounding import Rounding
from qir.ops import Clip, HardSwish, Input, Pointwise, Quantize
from qir.pipeline.context import Context
from qir_passes.quantization.calibration.calibrators import Calibrator
from qir_passes.quantization.calibration.lattice import declared_lattice, observed_lattice
from qir_passes.quantization.calibration.statistics import Observed, Watcher
from qir_passes.quantization.grids import Grid, covering
from qir_passes.quantization.placement import Site

_LATTICE_ELEMENTS = 1 << 15  # how much of the data is searched for a lattice


def calibrate_sites(
    graph: Graph,
    reference: Graph,
    sites: Sequence[Site],
    gains: Mapping[Node, Floats],
    context: Context,
) -> None:
    """`reference` is `graph` as it was before the quantizers of `sites` were placed."""
    data = context.calibration("quantizing a float model")

    @cache
    def calibrator(text: str) -> Calibrator:
        made: Calibrator = context.registry.create("calibrator", text)
        return made

    sources = [site.node.inputs[0] for site in sites]
    bins = [calibrator(site.scheme.calibrator).bins for site in sites]
    watcher = Watcher(reference, [x.name for x in sources], data, context)
    extents = watcher.extents()
    seen, wanted = {}, {}
    for i, (site, x) in enumerate(zip(sites, sources, strict=True)):
        per_channel = site.scheme.activation_steps == "channel" and x.type.channels > 1
        seen[i] = extents[x.name].observed(per_channel, gains[x])
        if bins[i]:
            wanted[i] = x.name, seen[i], bins[i] // 4 if per_channel else bins[i]
    seen |= watcher.with_histograms(wanted)

    twins = {node.name: node for node in reference.nodes}
    for i, (site, x) in enumerate(zip(sites, sources, strict=True)):
        scheme = site.scheme
        chosen = _lossless(twins[x.name], site, seen[i], data)
        if chosen is None:
            lo, hi = calibrator(scheme.calibrator).range(seen[i], 2**scheme.activations)
            lo, hi = np.clip([lo, hi], *possible_range(x))
            bits, symmetric = scheme.activations, scheme.symmetric
            chosen = covering(lo, hi, bits, symmetric=symmetric, pow2=scheme.pow2), "half_up"
        (dtype, step, zero), rounding = chosen
        op = Quantize(rounding=rounding)
        graph.update(site.node, op, dtype=dtype, step=step.squeeze(), zero=zero.squeeze())


def possible_range(node: Node) -> tuple[float, float]:
    """What an activation function, or an input's declared range, lets `node` reach."""
    match node.op:
        case Clip(lo=lo, hi=hi) | Input(range=(lo, hi)):
            return lo, hi
        case HardSwish():
            return -0.375, np.inf
        case Pointwise(name="sigmoid" | "tanh"):
            return -1.0, 1.0
    return -np.inf, np.inf


def _lossless(x: Node, site: Site, seen: Observed, data: Dataset) -> tuple[Grid, Rounding] | None:
    """The grid of the integers that `x` was made from, if it was."""
    scheme = site.scheme
    if not site.before_weights or scheme.pow2:
        return None
    lattice = declared_lattice(x, len(seen.gain))
    if lattice is None:
        count = min(len(data), -(-_LATTICE_ELEMENTS // x.type.size))
        batch, nodes = data.read(np.arange(count)).x, ancestry([x])
        given = {n: n.op.admit(n, batch[n.name]) for n in nodes if isinstance(n.op, Input)}
        (values,) = Evaluator(nodes).run(given, [x])
        lattice = observed_lattice(x.type.real(values), seen)
    return lattice.grid(scheme.activations, scheme.symmetric) if lattice else None
