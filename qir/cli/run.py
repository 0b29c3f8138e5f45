"""`qir run`."""

import io
import sys
import zipfile
from argparse import Namespace
from collections.abc import Mapping

import numpy as np

from qir.accuracy.running import batches, fastest_runner, run_over
from qir.cli.session import open_model
from qir.data import open_data
from qir.display import printable
from qir.errors import OutputError
from qir.files import check_writable, write_files
from qir.ir import Array
from qir.state import with_state


def run(args: Namespace) -> None:
    graph, context = open_model(args)
    as_archive = args.output and args.output.suffix.lower() == ".npz"
    if args.output and not as_archive and len(graph.data_outputs) > 1:
        raise OutputError(
            f"the model has {len(graph.data_outputs)} outputs; write them to a .npz file"
        )
    data = open_data(args.data, graph, strict_labels=False)
    check_writable(*filter(None, [args.output, args.trace]))
    if args.backend or args.trace:
        runner = context.build(graph, args.backend or "numpy")
    else:
        runner = fastest_runner(graph, context, len(data))

    (outputs, _), files = run_over(runner, data, context.reporter), {}
    if args.output:
        files[args.output] = _npz(outputs) if as_archive else _npy(*outputs.values())
    if args.trace:
        steps = batches(with_state(data, graph, context.build), graph, context.reporter, "tracing")
        parts = [runner.trace(batch.x) for batch in steps]
        files[args.trace] = _npz({k: np.concatenate([part[k] for part in parts]) for k in parts[0]})
    write_files(files)
    if not args.output:
        for name, y in outputs.items():
            print(f"# {printable(name)} {list(y.shape)}, a sample on each line")
            np.savetxt(sys.stdout, y.reshape(len(y), -1), "%.9g")


def _npy(array: Array) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _npz(arrays: Mapping[str, Array]) -> bytes:
    """As `np.savez`, which cannot take a layer called `file`."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", _npy(array))
    return buffer.getvalue()
