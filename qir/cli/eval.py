"""`qir eval`."""

from argparse import Namespace
from dataclasses import asdict

from qir import compiler
from qir.cli.session import open_against, open_model
from qir.cli.terminal import describe_scores, print_json
from qir.data import open_data
from qir.errors import DataError


def run(args: Namespace) -> None:
    graph, context = open_model(args)
    against, data = open_against(args, graph, context), open_data(args.data, graph)
    if against is None and not data.labelled:
        raise DataError(f"{args.data} has no labels (y); add them, or compare with --against MODEL")
    scores = compiler.score(graph, data, context, against, args.backend)
    if not (lines := describe_scores(scores, args.against)):
        raise DataError(
            "top-1 needs class labels and an output of class scores; use --against MODEL"
        )
    if args.json:
        print_json(asdict(scores))
    else:
        print(f"{scores.samples:,} samples", *lines, sep="\n")
