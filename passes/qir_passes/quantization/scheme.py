"""The options of `calibrate` and `quantize`, for the whole model and for each layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from qir import Pass
from qir.errors import PipelineError

Steps: TypeAlias = Literal["channel", "tensor"]
Source: TypeAlias = Literal[
    "activation", "cam", "fisher", "gradcam", "guided", "guided-gradcam", "uniform"
]

MOST_BITS = 32  # of an activation that is widened, by an override or by calibration
WIDTHS = ("weights", "activations", "edges", "vectors", "outputs", "embeddings", "branches")
LAYER_OPTIONS = (
    *("weights", "activations", "weight_steps", "activation_steps"),
    *("symmetric", "weight_zero", "pow2", "calibrator", "balance", "correct_bias", "embeddings"),
    "headroom",
)
_MODEL_OPTIONS = (
    "samples",
    "edges",
    "vectors",
    "outputs",
    "branches",
    "contribution",
    "widest",
    "fuse",
    "accumulator",
)


def option(default: Any, help: str, **metadata: str) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


@dataclass(frozen=True)
class Scheme(Pass):
    weights: int = option(8, "bits of each weight, 2 to 16")
    activations: int = option(8, "bits of each stored activation, 2 to 16")
    weight_steps: Steps = option("channel", "a weight step per output channel, or per tensor")
    activation_steps: Steps = option("channel", "an activation step per channel, or per tensor")
    symmetric: bool = option(False, "give activations no zero point")
    weight_zero: bool = option(False, "give weights a zero point")
    pow2: bool = option(False, "make every step a power of two")
    calibrator: str | None = option(
        None,
        "how ranges are chosen: by default holdout, and weighted under 7 bits",
        kind="calibrator",
    )
    samples: int | None = option(
        None, "how many samples to use, if not all; a tiny model uses more"
    )
    edges: int = option(8, "fewest bits for the weights and input of the first and last layers")
    vectors: int = option(12, "fewest bits for what follows a global pool")
    outputs: int = option(16, "fewest bits for outputs and for the logits of a softmax")
    branches: int = option(14, "fewest bits for the input of a layer whose result goes into a norm")
    embeddings: int = option(8, "bits of each element of an embedding table, 2 to 16")
    widest: int = option(MOST_BITS, "most bits for any activation or weight, 8 to 32")
    headroom: float = option(1.0, "a factor on each activation's calibrated range")
    contribution: Source = option("uniform", "what says how much a channel's range matters")
    balance: bool = option(True, "widen ranges per channel where the next weights gain by it")
    correct_bias: bool = option(True, "cancel the mean error of rounding a layer's weights")
    fuse: bool = option(True, "leave an accumulator unrounded until after its residual add")

    def __post_init__(self) -> None:
        for name in WIDTHS:
            bits = getattr(self, name)
            if type(bits) is not int or not 2 <= bits <= 16:
                raise PipelineError(f"{name} must be a whole number from 2 to 16, not {bits!r}")
        if type(self.widest) is not int or not 8 <= self.widest <= MOST_BITS:
            raise PipelineError(f"widest must be a whole number from 8 to 32, not {self.widest!r}")
        if not (isinstance(self.headroom, int | float) and 0 < self.headroom < 1e9):
            raise PipelineError(f"headroom must be a number above 0, not {self.headroom!r}")
        if self.samples is not None and self.samples < 1:
            raise PipelineError(f"samples must be at least 1, not {self.samples}")
        for name in ("weight_steps", "activation_steps"):
            if (steps := getattr(self, name)) not in ("channel", "tensor"):
                raise PipelineError(f"{name} must be 'channel' or 'tensor', not {steps!r}")

    @property
    def ties_concatenations(self) -> bool:
        """Whether what is joined must share a step, as other runtimes want."""
        return self.activation_steps == "tensor" and not self.fuse

    @property
    def repairable(self) -> frozenset[str]:
        """The layer options that may be changed for accuracy without defeating this scheme."""
        may_widen = self.widest > 8 and not self.ties_concatenations
        allowed = {
            "headroom": True,
            "weights": may_widen and self.weights >= 8,
            "activations": may_widen and self.activations >= 8,
            "activation_steps": self.activation_steps == "channel",
        }
        return frozenset(name for name, is_allowed in allowed.items() if is_allowed)

    def overridden(self, options: Mapping[str, Any], layer: str) -> Scheme:
        """This scheme with those of a layer's `options` that concern it."""
        own = {name: value for name, value in options.items() if name in LAYER_OPTIONS}
        if own.get("activations") in range(17, MOST_BITS + 1):  # which one tensor alone may have
            own["activations"] = 16
        try:
            if others := options.keys() & set(_MODEL_OPTIONS):
                raise PipelineError(f"{min(others)} holds for the whole model: give it to the pass")
            return replace(self, **own) if own else self
        except PipelineError as error:
            raise PipelineError(f"the override for layer {layer!r}: {error}") from None
