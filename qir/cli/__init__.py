"""The `qir` command. Nothing heavy is imported until the arguments have been read."""

import atexit
import errno
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from qir.cli.arguments import parse_arguments
from qir.errors import PluginWarning, QirError
from qir.files import guarding_inputs
from qir.wording import command_line


@command_line()
def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0, with 2 for bad input, with 130 on Ctrl-C, and with 1 for a bug."""
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(20_000)  # imports and graphs make many objects, and nearly all of them last
    atexit.register(gc.freeze)  # so Python need not search them for garbage as it exits
    try:
        with warnings.catch_warnings(), guarding_inputs():
            warnings.simplefilter("default", PluginWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            import_module(f"qir.cli.{args.command}").run(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    except BrokenPipeError:  # as under `| head`
        _drop_output()
        return 141
    except Exception as error:
        if args.traceback:
            raise
        if isinstance(error, MemoryError):
            _say(f"error: out of memory. {error}")
        elif isinstance(error, OSError) and error.errno == errno.ENOSPC:
            _say(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
            _drop_output()
        elif isinstance(error, QirError | OSError):
            _say(f"error: {error}")
        else:
            _say(f"internal error: {error!r}; --traceback shows where")
            return 1
        return 2
    return 0


def _say(text: str) -> None:
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.split("\n"))
    print("qir:", "\n".join(lines), file=sys.stderr)


def _drop_output() -> None:
    """Keep Python from failing again, as it exits, to write what standard output still holds."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
