"""The built-in passes. Each hook imports what it provides, so that starting up stays quick."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qir import hookimpl

if TYPE_CHECKING:
    from qir import Component, Pass


@hookimpl
def qir_passes() -> list[type[Pass]]:
    from qir_passes.fixpoint import Fixpoint
    from qir_passes.folding.compact import Compact
    from qir_passes.folding.fold import Fold
    from qir_passes.lowering import Lower
    from qir_passes.mixed.passes import MIXED
    from qir_passes.pruning import Prune
    from qir_passes.quantization.passes import QUANTIZATION
    from qir_passes.streaming import Stream

    return [Fold, Prune, Compact, Fixpoint, Lower, Stream, *QUANTIZATION, *MIXED]


@hookimpl
def qir_calibrators() -> list[type[Component]]:
    from qir_passes.quantization.calibration.calibrators import CALIBRATORS

    return list(CALIBRATORS)


@hookimpl
def qir_strategies() -> list[type[Component]]:
    from qir_passes.mixed.passes import STRATEGIES

    return list(STRATEGIES)
