"""Tells the user where a program could saturate."""

from qir import Reporter
from qir.integer_forms import Affine, Lowering
from qir.ir import Node


def note_inputs(lowering: Lowering, reporter: Reporter) -> None:
    for before, after in zip(lowering.source.inputs, lowering.graph.inputs, strict=True):
        if before.is_float:
            lo, hi = Affine.of(after).extremes()
            reporter.note(
                f"input {after.name!r} is {after.type.dtype}: it takes {lo:g} to {hi:g}, "
                "and saturates beyond"
            )


def note_limits(lowering: Lowering, reporter: Reporter) -> None:
    """Name the value with the least room, of those that no proof keeps from saturating."""
    ranges, limits = lowering.precision.ranges, lowering.unproven
    if not limits:
        return

    def share(node: Node) -> float:
        return ranges[node].greatest / limits[node]

    tightest = max(limits, key=share)
    source = "the calibration samples" if ranges.is_calibrated else "probes of the input's range"
    count = "one value is" if len(limits) == 1 else f"{len(limits)} values are"
    reporter.note(
        f"{count} sized from {source}, and not proven to fit. The tightest is {tightest.name!r}, "
        f"which reached {ranges[tightest].greatest:.3g} and saturates at {limits[tightest]:.3g}"
    )
