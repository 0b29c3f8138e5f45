"""Each layer's error and what to do about it: the data behind `show --against` and the report."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qir.accuracy.attribution import attribute
from qir.accuracy.fidelity import Fidelity
from qir.accuracy.holdout import chosen
from qir.accuracy.measurer import Measurer
from qir.accuracy.remedies import Advice, Leeway, advise
from qir.accuracy.scores import Scores
from qir.data import Dataset
from qir.display import html_table
from qir.ir import Graph
from qir.pipeline.context import Context

_MOST_SAMPLES = 128
_ADVISED, _LEAST_SHARE = 3, 5  # the most causes to advise on, and the percent that each must have


@dataclass(frozen=True)
class LayerErrors:
    scores: Scores  # of the outputs
    samples: int  # on which the layers were measured
    layers: dict[str, Fidelity]  # each tensor that the program stores, by name
    causes: list[Advice]  # the greatest first

    @property
    def advice(self) -> list[Advice]:
        """The few causes that matter most."""
        least = min(_LEAST_SHARE, self.causes[0].error_share / 2) if self.causes else 0
        return [each for each in self.causes[:_ADVISED] if each.error_share >= max(least, 0.5)]

    def _repr_html_(self) -> str:
        headings = "layer", "own dB", "total dB", "error %", "mostly", "clipped %"
        rows = (
            (name, x.own_sqnr, x.cumulative_sqnr, x.error_share, x.cause, x.clipped)
            for name, x in self.layers.items()
        )
        caption = " ".join(f"{each}." for each in self.advice)
        return self.scores._repr_html_() + html_table(caption, headings, rows)


def layer_errors(program: Graph, source: Graph, data: Dataset, context: Context) -> LayerErrors:
    some = data.subset(chosen(data, _MOST_SAMPLES))
    measured = Measurer(source, some, replace(context, metric=None), labelled=False).measure(
        program
    )
    found = attribute(measured)
    causes = advise(measured.program, found.causes, measured.ratios, Leeway(source))
    return LayerErrors(measured.scores, found.samples, found.layers, causes)
