"""What a user can ask of a program."""

from dataclasses import dataclass
from typing import NamedTuple

from qir import Cost


class Accuracy(NamedTuple):
    drop: float
    sqnr: float


@dataclass(frozen=True)
class Limits:
    max_drop: float | None = None
    min_sqnr: float | None = None
    weight_bytes: int | None = None
    arena_bytes: int | None = None
    margin: float | None = None  # standard errors to allow for; None trusts the data at hand

    @property
    def on_accuracy(self) -> bool:
        return self.max_drop is not None or self.min_sqnr is not None

    @property
    def on_memory(self) -> bool:
        return self.weight_bytes is not None or self.arena_bytes is not None

    def allow(self, accuracy: Accuracy) -> bool:
        return (self.max_drop is None or accuracy.drop <= self.max_drop) and (
            self.min_sqnr is None or accuracy.sqnr >= self.min_sqnr
        )

    def excess(self, cost: Cost) -> tuple[int, int]:
        """The bytes of weights, and of arena, that are too many."""
        pairs = (cost.weight_bytes, self.weight_bytes), (cost.arena_bytes, self.arena_bytes)
        weights, arena = (0 if most is None else max(used - most, 0) for used, most in pairs)
        return weights, arena

    def __str__(self) -> str:
        given = {k: v for k, v in vars(self).items() if v is not None and k != "margin"}
        return ", ".join(f"{name}={value:.12g}" for name, value in given.items())
