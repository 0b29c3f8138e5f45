"""From a command's arguments to the things that it works with."""

from argparse import Namespace
from dataclasses import fields
from typing import Any

from qir import compiler
from qir.cli.terminal import TerminalReporter
from qir.compiler import Settings
from qir.data import Reading
from qir.ir import Graph
from qir.pipeline.context import Context
from qir.plugins.registry import Registry
from qir.preprocessing import Preprocessing
from qir.state import suggestion


def registry_of(args: Namespace) -> Registry:
    return Registry(args.plugin, args.block_plugin)


def settings_of(args: Namespace) -> Settings:
    given: dict[str, Any] = {f.name: getattr(args, f.name, None) for f in fields(Settings)}
    given["reading"] = {f.name: getattr(args, f.name, None) for f in fields(Reading)}
    return Settings(**given)


def open_model(args: Namespace) -> tuple[Graph, Context]:
    registry, settings = registry_of(args), settings_of(args)
    target = registry.create("target", settings.target or "host")
    graph = compiler.load(args.model, registry, settings, dims=args.dims)
    context = Context(registry, target, reporter=TerminalReporter())
    if hint := suggestion(graph):
        context.reporter.warn(hint)
    return graph, context


def open_against(args: Namespace, graph: Graph, context: Context) -> Graph | None:
    """The model of `--against`, cut where `graph` was."""
    if args.against is None:
        return None
    kept: dict[str, Any] = {key: graph.meta.get(key) for key in ("outputs", "constants", "state")}
    settings = Settings(**kept)
    other = compiler.load(args.against, context.registry, settings, dims=args.dims)
    if not Preprocessing.recorded(other):
        Preprocessing.recorded(graph).apply(other)
    return other
