"""The commands and their options."""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import qir
from qir.errors import unknown

_DATA = "a .npy or .npz file (x, and y for labels), or pictures, CSV or WAV files or their folder"
_SIGNED = ("--input-range", "--scale", "--mean", "--std")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"qir: error: {message}\nSee `{self.prog} --help`.\n")


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        print("qir", qir.__version__)
        parser.exit()


class _Paths(Action):
    """One path or, if the option is repeated, a list of them."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, option_string: str | None = None
    ) -> None:
        earlier = getattr(args, self.dest)
        paths = earlier if isinstance(earlier, list) else [earlier]
        setattr(args, self.dest, value if earlier is None else [*paths, value])


def parse_arguments(argv: Sequence[str]) -> Namespace:
    parser = _Parser(
        prog="qir",
        description="Compile trained neural networks into integer-only programs.",
        epilog="To start: qir compile model.onnx --calib samples.npz -o model.c",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, add_options, summary in (
        ("compile", _compile, "run a pipeline on a model, and write the result"),
        ("run", _run, "run a model on data"),
        ("eval", _eval, "measure accuracy against labels, and against another model"),
        ("show", _show, "list a model's layers, widths and sizes"),
        ("bench", _bench, "measure an integer program's speed, layer by layer"),
        ("board", _board, "check a program on a board over a serial port, and count its cycles"),
        ("passes", _passes, "list passes, presets and other components, or describe one"),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add_options(command)
        _plugins(command)
    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        parser.error(unknown("command", argv[0], commands.choices))
    args, extra = parser.parse_known_args(_with_signs_attached(argv))
    if args.command is None:
        parser.print_help()
        parser.exit(2)
    if extra:
        command = commands.choices[args.command]
        flags = re.findall(r"--[\w-]+", command.format_help())
        is_flag = extra[0].startswith("-")
        command.error(unknown("option", extra[0], flags) if is_flag else f"unexpected {extra[0]!r}")
    return args


def _with_signs_attached(argv: Sequence[str]) -> list[str]:
    """argparse takes the `-1:1` of `--input-range -1:1` for an option, unless `=` joins them."""
    joined: list[str] = []
    for word in argv:
        if joined and joined[-1] in _SIGNED and re.match(r"-[\d.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _compile(parser: ArgumentParser) -> None:
    add = parser.add_argument
    which = parser.add_mutually_exclusive_group().add_argument
    which(
        "-p",
        "--pipeline",
        help="passes and presets, such as 'fold,fixpoint(q=9)'; '' only converts "
        "(default: int8 for a float model, fold,fixpoint for a quantized one)",
    )
    which("-c", "--config", type=Path, metavar="FILE.toml", help="a pipeline file")
    add("--calib", action=_Paths, metavar="DATA", help=f"sample inputs: {_DATA}")
    add(
        "--eval",
        action=_Paths,
        metavar="DATA",
        help="data on which to measure accuracy against the source",
    )
    add(
        "--goal",
        type=float,
        metavar="DB",
        help="the SQNR to which every output is repaired; 0 keeps the first guess "
        "(default: 30, and less for large or few-bit models)",
    )
    _metric(parser)
    add("--target", metavar="NAME", help="the device (default: the host, and portable for .c)")
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        type=Path,
        metavar="OUT",
        help="a .qir, .c, .onnx or .tflite file; can be repeated (default: print the text)",
    )
    add(
        "--format",
        action="append",
        default=[],
        help="the backend that writes OUT, with its options, such as 'onnx(form=qdq)'",
    )
    add("--report", type=Path, metavar="FILE.html", help="write a page on every layer and pass")
    add(
        "--print-after",
        action="append",
        default=[],
        metavar="PASS",
        help="print the graph to standard error after this pass, or after 'all'",
    )
    _json(parser)
    _model(parser)


def _run(parser: ArgumentParser) -> None:
    _model(parser)
    _data(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="OUT.npy", help="or .npz (default: print them)")
    add("--trace", type=Path, metavar="OUT.npz", help="save every layer's tensor, as stored")


def _eval(parser: ArgumentParser) -> None:
    _model(parser)
    _data(parser)
    parser.add_argument("--against", metavar="MODEL", help="another model, such as the source")
    _metric(parser)
    _json(parser)


def _show(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--letters", action="store_true", help="print only the layers' letters")
    add("--target", metavar="NAME", help="the device whose costs to show (default: the host)")
    add("--against", metavar="MODEL", help="the source model: adds each layer's error on --eval")
    add("--eval", action=_Paths, metavar="DATA", help=_DATA)
    _json(parser)
    _model(parser)


def _bench(parser: ArgumentParser) -> None:
    parser.add_argument("--threads", type=_positive, default=1, metavar="N")
    parser.add_argument("--target", metavar="NAME", help="the device (default: the host)")
    _json(parser)
    _model(parser)


def _board(parser: ArgumentParser) -> None:
    _model(parser)
    add = parser.add_argument
    add("port", metavar="PORT", help="such as /dev/ttyACM0 or COM3")
    add("--data", metavar="DATA", help=f"{_DATA} (default: random inputs)")
    add("--samples", type=_positive, default=3, metavar="N", help="how many to send (default: 3)")
    add("--baud", type=_positive, default=115200, metavar="N", help="(default: 115200)")
    add(
        "--timeout",
        type=_positive,
        default=10,
        metavar="SECONDS",
        help="how long the board may be silent, as while it computes (default: 10)",
    )
    _json(parser)


def _passes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="NAME", help="a pass, preset, backend or the like"
    )


def _model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .onnx, .qir, .tflite or .pt2 file")
    add = parser.add_argument_group("reading the model").add_argument
    add("--scale", metavar="S", help="put (x * S - mean) / std in front of it; S can be 1/255")
    add("--mean", metavar="M,..", help="one number, or one for each channel")
    add("--std", metavar="S,..", help="one number, or one for each channel")
    add("--input-range", metavar="LO:HI", help="the raw values that it is fed, such as 0:255")
    add("--outputs", metavar="NAME,..", help="cut it at these values")
    add("--dims", type=_dims, metavar="NAME=N,..", help="fix its dynamic dimensions")
    add("--state", metavar="IN=OUT,..", help="feed each of these inputs its output's last value")
    add("--constants", metavar="NAME=X,..", help="fix these inputs at these values")
    add = parser.add_argument_group("reading data files; the model remembers these").add_argument
    add("--hop", metavar="N", help="rows or frames between windows (default: a window's length)")
    add("--columns", metavar="NAME,..", help="the columns of a table that it takes, in order")
    add("--label-column", metavar="NAME", help="the one with labels (default: label or class)")
    add("--decimal", metavar="point|comma", help="a table's decimal mark, where that is unclear")
    add("--sample-rate", metavar="HZ", help="of WAV files (default: that of the calibration files)")
    add("--letterbox", metavar="center|corner", help="pad pictures to fit, and do not crop them")
    add("--fill", metavar="GREY", help="what to pad them with (default: 114)")
    add("--bgr", action="store_const", const=True, help="feed pictures as blue, green, red")
    add("--classes", metavar="NAME,..", help="the classes' names, in the order of the scores")


def _data(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA)
    parser.add_argument("-b", "--backend", help="such as numpy or native (default: the fastest)")


def _metric(parser: ArgumentParser) -> None:
    parser.add_argument("--metric", metavar="NAME", help="a plugin's score of the outputs")


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _plugins(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("plugins").add_argument
    add("--plugin", action="append", default=[], metavar="FILE.py", help="load a one-file plugin")
    add("--block-plugin", action="append", default=[], metavar="NAME", help="leave one out")
    add("--traceback", action="store_true", help="show where in the code an error arose")


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _dims(text: str) -> dict[str, int]:
    pairs = [part.rpartition("=") for part in text.split(",")]
    if not all(name for name, _, _ in pairs):
        raise ArgumentTypeError(f"expected names and sizes, such as height=224,width=224: {text!r}")
    return {name.strip(): _positive(size) for name, _, size in pairs}
