"""What a pass can see and use besides its graph."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol, TypeVar

from qir.data import Dataset
from qir.errors import DataError, UnsupportedError
from qir.ir import Graph, Node
from qir.patterns import matches
from qir.pipeline.components import Pass, Target
from qir.runner import Runner

T = TypeVar("T")


@dataclass(frozen=True)
class Override:
    """Options for some layers only: those with a name that matches the glob `name`, or else
    those within a match of the letter `pattern`."""

    options: Mapping[str, Any]
    name: str | None = None
    pattern: str | None = None

    def layers(self, graph: Graph) -> list[Node]:
        if self.name is None:
            return [node for match in matches(graph, self.pattern or "") for node in match]
        # A name as it stands comes first, for those that hold brackets or stars themselves.
        if (node := graph.named.get(self.name)) and not node.is_constant:
            return [node]
        return [x for x in graph.nodes if not x.is_constant and fnmatchcase(x.name, self.name)]


class Reporter:
    """Where a compilation tells of its progress. This one is silent."""

    def progress(
        self, items: Iterable[T], description: str, total: int | None = None
    ) -> Iterable[T]:
        """`items`, with a progress bar if someone is watching."""
        return items

    def note(self, text: str) -> None:
        """Tell the user a fact about the result."""

    def warn(self, text: str) -> None:
        """Tell the user that the result may not be what they want. No reporter keeps this quiet."""
        logging.getLogger("qir").warning("%s", text)


class Catalog(Protocol):
    """What the plugins provide, and the ways to use that by name."""

    hook: Any  # pluggy's relay

    def classes(self, kind: str) -> Mapping[str, Any]: ...

    def find(self, kind: str, name: str) -> Any: ...

    def create(self, kind: str, text: str) -> Any: ...

    def run(self, graph: Graph, pipeline: str, context: Context) -> Graph: ...

    def outside_provider(self, item: Any) -> object: ...


@dataclass(frozen=True)
class Context:
    """What a pass can use besides its graph. Vary it with `dataclasses.replace`."""

    registry: Catalog
    target: Target
    calib: Dataset | None = None
    eval: Dataset | None = None
    overrides: tuple[Override, ...] = ()
    reporter: Reporter = field(default_factory=Reporter)
    # Findings for the report, by topic and then by layer name, such as "contribution".
    findings: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Files that a pass wants written. They appear, atomically, if the whole compilation succeeds.
    files: dict[Path, bytes] = field(default_factory=dict)
    # A Python caller's own measures, for search passes: a score to keep high, a loss to train on.
    metric: Callable[..., float] | None = None
    loss: Callable[..., Any] | None = None
    goal: float | None = None  # dB to which outputs are repaired, if not the default; 0 for never
    draft: bool = False  # whether this run is one trial of a search, which will be run again
    history: tuple[Pass, ...] = ()  # the passes of this pipeline that have placed or changed steps
    earlier: tuple[Pass, ...] = ()  # all the passes of this pipeline that have run

    def calibration(self, needed_by: str, graph: Graph) -> Dataset:
        """The calibration samples, or an error that says which pass needs them."""
        if self.calib is None:
            shapes = " and ".join(f"[{', '.join(map(str, ('N', *x.shape)))}]" for x in graph.inputs)
            raise DataError(
                f"{needed_by} needs sample inputs of shape {shapes}: give a .npy or .npz file or "
                "a folder of images with --calib"
            )
        return self.calib

    def build(self, graph: Graph, backend: str = "numpy", threads: int = 1) -> Runner:
        """A function that runs `graph` on a backend."""
        runner: Runner = self.registry.create("backend", backend).build(graph, self.target, threads)
        return runner

    def simulator(self, graph: Graph) -> Runner:
        """A quick runner for a graph with floats, where their last bits do not matter."""
        try:
            return self.build(graph, "onnxruntime")
        except UnsupportedError:  # a plugin's op
            return self.build(graph, "numpy")

    def run(self, graph: Graph, pipeline: str) -> Graph:
        """The result of another pipeline on a copy of `graph`."""
        return self.registry.run(graph, pipeline, self)

    def layer_options(self, graph: Graph) -> dict[Node, dict[str, Any]]:
        """The overridden options of each layer that has any. Later overrides win."""
        options: dict[Node, dict[str, Any]] = {}
        for override in self.overrides:
            for node in override.layers(graph):
                options.setdefault(node, {}).update(override.options)
        return options
