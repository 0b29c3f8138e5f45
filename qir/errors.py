"""The errors that bad input raises. Each message names the place at fault and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches

from qir.wording import for_reader


class QirError(Exception):
    """The base of every error that the user, rather than a bug, can cause.

    Its message may name the command line's flags: a caller in Python reads them as keywords.
    """

    def __str__(self) -> str:
        return for_reader(super().__str__())


class ModelError(QirError):
    """A model cannot be read."""


class GraphError(QirError):
    """A graph breaks a rule of the IR."""


class UnsupportedError(QirError):
    """A valid model needs something that a frontend, pass or backend does not have."""


class PipelineError(QirError):
    """A pipeline or one of its options is wrong."""


class DataError(QirError):
    """Data does not fit the model."""


class BudgetError(QirError):
    """A stated limit of accuracy or memory cannot be met."""


class AccuracyError(QirError):
    """A program is too far from its source to be of use."""


class PluginError(QirError):
    """A plugin is broken, or clashes with another."""


class PluginWarning(UserWarning):
    """An installed plugin, or a part of one, was left out."""


class ToolError(QirError):
    """An outside program or optional package is missing, or failed."""


class OutputError(QirError):
    """A result cannot be written."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and offer the nearest one or else a list."""
    names, name = sorted(set(known)), str(name)[:200]
    if nearest := get_close_matches(name, names, n=1) or get_close_matches(
        name.lower(), names, n=1
    ):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return f"unknown {kind} {name!r}; " + (f"choose from {listed}" if names else "there are none")
