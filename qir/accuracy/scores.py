"""The figures of a measurement, as users get them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from qir.accuracy.tasks import title_of
from qir.display import html_table


@dataclass(frozen=True)
class OutputScore:
    """One output against the other model's. Figures are dB about the mean."""

    name: str
    sqnr: float  # over all of it
    worst_sqnr: float
    worst: str  # which column, or columns, that is
    columns: list[float] | None  # the figure of each, if each is a quantity of its own


@dataclass(frozen=True)
class Scores:
    """Each is None, or empty, where it does not apply."""

    samples: int
    top1: float | None = None  # percent of labels matched
    against_top1: float | None = None  # the same, for the other model
    agreement: float | None = None  # percent of samples on which the two give one class
    sqnr: float | None = None  # dB about zero, over all outputs; infinite if they are identical
    worst_sqnr: float | None = None  # dB about the mean, of the worst output or column
    outputs: list[OutputScore] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # against the labels, and the caller's
    against_metrics: dict[str, float] = field(default_factory=dict)

    def describe(self, other: str = "source") -> Iterator[str]:
        """A phrase for each figure. `other` is what to call the other model."""
        for key, value in self.metrics.items():
            title, spell = title_of(key)
            theirs = self.against_metrics.get(key)
            yield f"{title} {spell(value)}" + (
                "" if theirs is None else f" ({other}: {spell(theirs)})"
            )
        if self.agreement is not None:
            yield f"agreement {self.agreement:.2f}%"
        if self.sqnr == math.inf:
            yield "identical outputs"
        elif self.outputs:
            worst = min(self.outputs, key=lambda each: each.worst_sqnr)
            is_whole = len(self.outputs) == 1 and worst.sqnr == worst.worst_sqnr
            where = "" if is_whole else f" at worst, in {worst.worst}"
            yield f"SQNR {worst.worst_sqnr:.1f} dB{where}"

    def _repr_html_(self) -> str:
        caption = f"{', '.join(self.describe('other'))}, on {self.samples:,} samples"
        rows = [(each.name, each.sqnr, each.worst_sqnr, each.worst) for each in self.outputs]
        return html_table(caption, ("output", "SQNR, dB", "at worst", "in"), rows)
