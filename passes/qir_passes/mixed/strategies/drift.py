"""The strategy that goes by how far weights move in training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from qir import Ranking, Search
from qir.errors import PipelineError
from qir.ir import Array
from qir_passes.quantization.scheme import option


@dataclass(frozen=True)
class Drift(Ranking):
    """Lower first the layers whose weights move least in a short training, or in checkpoints."""

    name = "drift"

    statistic: Literal["distance", "harm"] = option(
        "distance", "the mean square of how far weights move, or that times their rounding noise"
    )
    cycles: int = option(3, "how many times the training goes through its samples")
    checkpoints: tuple[Path, ...] = option((), "files of weights to compare, in place of training")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cycles < 1:
            raise PipelineError(f"cycles must be at least 1, not {self.cycles}")

    def statistics(self, search: Search) -> dict[str, float]:
        from qir_passes.mixed.strategies.checkpoints import movement_in_checkpoints
        from qir_passes.mixed.strategies.training import movement_in_training

        measure = _harm if self.statistic == "harm" else _distance
        if self.checkpoints:
            return movement_in_checkpoints(search, self.checkpoints, measure)
        return movement_in_training(search, self.cycles, measure)


def _distance(moved: Array, weights: Array) -> float:
    return float(np.square(moved, dtype=np.float64).mean())


def _harm(moved: Array, weights: Array) -> float:
    """What rounding would add to the loss, for each weight and so for each byte saved.

    Movement follows the gradient, whose square stands for the loss's curvature (the diagonal of
    the Fisher information). The noise of rounding goes with the square of a filter's peak.
    Distance alone ignores that, so rescaling a layer changes its rank though not the network.
    """
    peaks = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True)
    return _distance(moved * peaks, weights)
