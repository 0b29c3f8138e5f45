"""`qir show`."""

from argparse import Namespace
from dataclasses import asdict

from qir.accuracy import layer_errors
from qir.cli.session import open_against, open_model
from qir.cli.terminal import describe_size, print_json, table
from qir.data import open_data
from qir.display import cell
from qir.errors import DataError
from qir.patterns import letters
from qir.pipeline.config import format_override
from qir.report.rows import COLUMNS, layer_rows
from qir.summary import Port, summarize


def run(args: Namespace) -> None:
    if (args.against is None) != (args.eval is None):
        raise DataError("each layer's error needs both --against MODEL and --eval DATA")
    graph, context = open_model(args)
    if args.letters and not args.json:
        print(letters(graph))
        return
    summary, measured = summarize(graph, context.target), None
    if source := open_against(args, graph, context):
        data = open_data(args.eval, graph, strict_labels=False)
        measured = layer_errors(graph, source, data, context)
    rows = layer_rows(summary, measured)
    if args.json:
        errors = measured and {
            "eval": asdict(measured.scores),
            "causes": list(map(asdict, measured.causes)),
        }
        print_json(asdict(summary) | {"layers": rows} | (errors or {}))
        return
    if rows:
        headings = [heading for heading, _ in COLUMNS.values()]
        print(table(headings, ([row.get(key) for key in COLUMNS] for row in rows)), end="\n\n")
    print(*(_port("input ", port) for port in summary.inputs), sep="\n")
    print(*(_port("output", port) for port in summary.outputs), sep="\n")
    for port in summary.state:
        print(_port("state ", port))
    print(f"{summary.heading}: {describe_size(summary)}, {summary.operations:,} operations")
    if measured:
        print(cell(", ".join(measured.scores.describe())))
    for advice in measured.advice if measured else ():
        print(f"\n# {cell(advice)}.")
        for override in advice.overrides:
            print(*map(cell, format_override(override).split("\n")), sep="\n")


def _port(kind: str, port: Port) -> str:
    step, zero = (
        f"{x:g}" if isinstance(x, int | float) else "per channel" for x in (port.step, port.zero)
    )
    meaning = "" if port.type.startswith("f32") else f", step {step}, zero {zero}"
    return f"{kind} {cell(port.name)}: {port.type}{meaning}"
