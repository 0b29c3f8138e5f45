"""qir compiles trained neural networks into integer-only programs."""

from qir.api import build, compile, load
from qir.errors import QirError
from qir.ir import Graph
from qir.plugins.hookspecs import hookimpl

__all__ = ["Graph", "QirError", "build", "compile", "hookimpl", "load"]
