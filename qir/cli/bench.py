"""`qir bench`."""

from argparse import Namespace
from typing import Any

from qir.cli.session import open_model
from qir.cli.terminal import print_json, table
from qir.display import cell
from qir.errors import UnsupportedError
from qir.ir import Graph, Stage
from qir.pipeline.context import Context


def run(args: Namespace) -> None:
    graph, context = open_program(args)
    measured = context.target.bench(graph, args.threads)
    if measured is None:
        native = context.registry.create("backend", "native")
        measured = native.bench(graph, context.target, args.threads)
    print_measured(measured, args.json)


def open_program(args: Namespace) -> tuple[Graph, Context]:
    graph, context = open_model(args)
    if graph.stage is not Stage.INTEGER:
        raise UnsupportedError(
            f"{args.model} is at the {graph.stage} stage, and only integer programs are measured; "
            f"first run: qir compile {args.model} -o model.qir"
        )
    return graph, context


def print_measured(measured: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(measured)
        return
    layers = measured.pop("layers", [])
    keys = list(dict.fromkeys(key for layer in layers for key in layer))
    rows = [[layer.get(key) for key in keys] for layer in layers]
    if rows:
        print(table([key.replace("_", " ") for key in keys], rows), end="\n\n")
    for key, value in measured.items():
        print(f"{key.replace('_', ' ')}: {cell(value)}")
