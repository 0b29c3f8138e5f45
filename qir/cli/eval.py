"""`qir eval`."""

from argparse import Namespace
from dataclasses import asdict, replace

from qir import compiler
from qir.cli.session import open_against, open_model
from qir.cli.terminal import print_json, table
from qir.data import open_data
from qir.display import printable
from qir.errors import DataError


def run(args: Namespace) -> None:
    graph, context = open_model(args)
    context = replace(context, metric=compiler.metric_of(args.metric, context.registry))
    against, data = open_against(args, graph, context), open_data(args.data, graph)
    if against is None and not (data.labelled or context.metric):
        raise DataError(
            f"{args.data} has no labels: give it y, or a subfolder for every class, or name the "
            "classes with --classes; or compare with --against MODEL"
        )
    scores = compiler.score(graph, data, context, against, args.backend)
    if not (lines := list(scores.describe(args.against))):
        raise DataError(
            "the labels fit no output: give a class for each sample or for each place, or values "
            "in an output's own shape; or compare with --against MODEL"
        )
    if args.json:
        print_json(asdict(scores))
        return
    print(f"{scores.samples:,} samples", *map(printable, lines), sep="\n")
    if len(scores.outputs) > 1:
        rows = ((x.name, x.sqnr, x.worst_sqnr) for x in scores.outputs)
        print(table(("output", "SQNR, dB", "worst column"), rows))
