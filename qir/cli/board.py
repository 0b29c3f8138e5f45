"""`qir board`."""

from argparse import Namespace
from functools import partial

from qir.cli.bench import open_program, print_measured
from qir.data import open_data


def run(args: Namespace) -> None:
    graph, context = open_program(args)
    samples = args.samples
    if args.data:
        samples = next(open_data(args.data, graph, strict_labels=False).batches(args.samples)).x
    target_of = partial(context.registry.create, "target")
    backend = context.registry.create("backend", "c")
    measured = backend.check_board(graph, args.port, target_of, samples, args.baud, args.timeout)
    print_measured(measured, args.json)
