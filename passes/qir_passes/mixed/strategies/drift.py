"""The strategy that goes by how far weights move in training."""

from dataclasses import dataclass
from pathlib import Path

from qir import Ranking, Search
from qir.errors import PipelineError
from qir_passes.quantization.scheme import option


@dataclass(frozen=True)
class Drift(Ranking):
    """Lower first the layers whose weights move least in a short training, or in checkpoints."""

    name = "drift"

    cycles: int = option(3, "how many times the training goes through its samples")
    checkpoints: tuple[Path, ...] = option((), "files of weights to compare, in place of training")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cycles < 1:
            raise PipelineError(f"cycles must be at least 1, not {self.cycles}")

    def statistics(self, search: Search) -> dict[str, float]:
        from qir_passes.mixed.strategies.checkpoints import movement_in_checkpoints
        from qir_passes.mixed.strategies.training import movement_in_training

        if self.checkpoints:
            return movement_in_checkpoints(search, self.checkpoints)
        return movement_in_training(search, self.cycles)
