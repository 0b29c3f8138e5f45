"""`qir show`."""

from argparse import Namespace
from dataclasses import asdict

from qir.cli.session import open_model
from qir.cli.terminal import print_json
from qir.patterns import letters
from qir.summary import summarize


def run(args: Namespace) -> None:
    graph, context = open_model(args)
    if args.letters and not args.json:
        print(letters(graph))
    else:
        print_json(asdict(summarize(graph, context.target)))
