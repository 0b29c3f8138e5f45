"""The base classes of everything that a plugin can provide, ops apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from qir.errors import UnsupportedError
from qir.ir import Bools, Graph, Ints, Node, Stage

if TYPE_CHECKING:
    from qir.pipeline.context import Context
    from qir.runner import Runner


@dataclass(frozen=True)
class Component:
    """Something that users name, as `name` or `name(option=value)`.

    A subclass is a frozen dataclass: its fields are its options, and its docstring is its help.
    """

    name: ClassVar[str]


@dataclass(frozen=True)
class Pass(Component):
    """One step of a pipeline."""

    needs: ClassVar[tuple[Stage, ...]] = tuple(Stage)  # the stages that it accepts
    leaves: ClassVar[Stage | None] = None  # the stage after it, if that is another one
    polishes: ClassVar[bool] = False  # whether it is so slow that a `Context.draft` does without it

    def run(self, graph: Graph, context: Context) -> Graph | None:
        """Edit `graph`, which is the pipeline's own, or return another to take its place."""
        raise NotImplementedError


@dataclass(frozen=True)
class SourceOp(Component):
    """Translates an op of ONNX or PyTorch that qir does not know.

    Its `name` is `domain::Type` for ONNX, whose own domain is `ai.onnx`, and `namespace::op` for
    PyTorch, as in `aten::cumsum`. It comes before a rule of the frontend's own.
    """

    def translate(self, graph: Graph, *operands: Any, **attributes: Any) -> Node | Sequence[Node]:
        """Add nodes that compute the op to `graph`, and return its result or results.

        An operand that depends on the inputs is a node, with the source's axes less the batch axis.
        A constant one is a NumPy array, and any other argument is a Python value.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Metric(Component):
    """A score of a model's outputs, to keep high. `--metric` names one."""

    def __call__(self, outputs: Any, labels: Any) -> float:
        """`outputs` has every sample: an array, or a tuple of them. `labels` may be None."""
        raise NotImplementedError


@dataclass(frozen=True)
class LoadOptions:
    ops: Mapping[str, Any]  # every registered op class, by name
    example_inputs: Any = None  # for a model that is a Python object
    outputs: tuple[str, ...] = ()  # cut the model at these values; what follows need not load
    dims: Mapping[str, int] = field(default_factory=dict)  # sizes for named dynamic dimensions
    source_ops: Mapping[str, type[SourceOp]] = field(default_factory=dict)  # by name
    # Values for inputs. Those that a frontend leaves as inputs are fixed once the graph is read.
    constants: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Frontend(Component):
    """Reads a model."""

    suffixes: ClassVar[tuple[str, ...]] = ()

    def accepts(self, source: object) -> bool:
        return isinstance(source, Path) and source.suffix.lower() in self.suffixes

    def load(self, source: Any, options: LoadOptions) -> Graph:
        raise NotImplementedError


@dataclass(frozen=True)
class Backend(Component):
    """Runs a graph, writes it to files with one of `suffixes`, or both."""

    suffixes: ClassVar[tuple[str, ...]] = ()
    # The target that its files are for, if a model compiled straight to one names no other.
    target: ClassVar[str | None] = None

    @property
    def writes_folder(self) -> bool:
        """Whether the path that `export` is given names a folder."""
        return False

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        raise UnsupportedError(f"the {self.name} backend writes files, and cannot run a model")

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        """The contents of `path` and of any files beside it. `target` is None unless named.
        A folder that must be made has the contents `qir.pipeline.FOLDER`."""
        raise UnsupportedError(f"the {self.name} backend runs models, and writes no files")


@dataclass(frozen=True)
class LayerCost:
    weight_bytes: int = 0  # weights, as packed
    flash_bytes: int = 0  # constants, weights included, and an estimate of the code
    arena_bytes: int = 0  # in use while the layer runs
    operations: int = 0  # multiply-accumulates, or elements for a layer without weights


@dataclass(frozen=True)
class Cost:
    """What an integer program takes on a target, by node name and in all."""

    layers: Mapping[str, LayerCost]
    arena_bytes: int

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.layers.values())

    @property
    def flash_bytes(self) -> int:
        return sum(layer.flash_bytes for layer in self.layers.values())


@dataclass(frozen=True)
class WeightLimit:
    """Weights that keep to this get a faster kernel: in each filter, flattened, every `run`
    neighbours must have positive weights, and negative ones, that sum to at most `total`.

    If `alternating`, two runs share each stretch of twice that length, and take pairs in turn.
    With a `restart`, the runs begin afresh after every so many elements.
    """

    run: int
    total: int
    alternating: bool = False
    restart: int = 0

    def runs(self, count: int, used: Bools | None = None) -> Ints:
        """The run of each of a filter's `count` elements, if all but those `used` are to go."""
        kept = (np.ones(count, bool) if used is None else used).reshape(-1, self.restart or count)
        i = np.maximum(kept.cumsum(1) - 1, 0)
        runs = i // (2 * self.run) * 2 + i // 2 % 2 if self.alternating else i // self.run
        return np.ravel(runs + np.arange(len(runs))[:, None] * (runs.max() + 1))


@dataclass(frozen=True)
class Target(Component):
    """A device. Passes ask it about costs without importing its backend."""

    preset: ClassVar[str | None] = None  # the pipeline for a float model, if not the usual one
    # Options that every pass which has them must take, for the program to be one that it can run.
    constraints: ClassVar[Mapping[str, Any]] = {}
    # Whether it may look tables up in registers, so that fewer entries are worth more arithmetic.
    shuffles: ClassVar[bool] = True

    def cost(self, graph: Graph) -> Cost:
        raise NotImplementedError

    def room(self) -> tuple[int | None, int | None]:
        """The most `flash_bytes` and `arena_bytes` that a program's cost may have, if limited."""
        return None, None

    def check(self, graph: Graph) -> None:
        """Raise `BudgetError` if a finished integer program is beyond the device's limits."""

    def weight_limit(self, layer: Node) -> WeightLimit | None:
        """What rounding can do for the speed of a layer whose operands are already quantizers."""
        return None

    def weight_wishes(self, layer: Node) -> Mapping[WeightLimit, float]:
        """Limits that rounding may keep to where that costs little accuracy, from the loosest to
        the tightest, each with the share of the layer's time that it saves."""
        return {}

    def bench(self, graph: Graph, threads: int) -> dict[str, Any] | None:
        """Measure an integer program: JSON totals, and `layers`, a list of rows with a `name`.
        None leaves it to the native backend, which times it on this machine."""
        raise UnsupportedError(f"target {self.name} cannot be measured on this machine")
