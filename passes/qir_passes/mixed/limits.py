"""What a user can ask of a program."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from qir import Cost, Target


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
    flash_bytes: int | None = None  # for weights, other constants and code

    def on(self, target: Target) -> "Limits":
        """These limits and the device's own."""
        flash, arena = target.room()
        arenas = [most for most in (arena, self.arena_bytes) if most is not None]
        return replace(self, flash_bytes=flash, arena_bytes=min(arenas, default=None))

    @property
    def on_accuracy(self) -> bool:
        return self.max_drop is not None or self.min_sqnr is not None

    @property
    def on_memory(self) -> bool:
        return (self.weight_bytes, self.flash_bytes, self.arena_bytes) != (None, None, None)

    def allow(self, accuracy: Accuracy) -> bool:
        return (self.max_drop is None or accuracy.drop <= self.max_drop) and (
            self.min_sqnr is None or accuracy.sqnr >= self.min_sqnr
        )

    def excess(self, cost: Cost) -> tuple[int, int]:
        """The bytes of weights, and of arena, that are too many."""
        weights, flash, arena = (
            0 if most is None else max(used - most, 0)
            for used, most in (
                (cost.weight_bytes, self.weight_bytes),
                (cost.flash_bytes, self.flash_bytes),
                (cost.arena_bytes, self.arena_bytes),
            )
        )
        return max(weights, flash), arena

    def __str__(self) -> str:
        given = {k: v for k, v in vars(self).items() if v is not None and k != "margin"}
        return ", ".join(f"{name}={value:.12g}" for name, value in given.items())
