"""A program as a loaded library."""

from __future__ import annotations

import ctypes
import hashlib
import os
import weakref
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

import qir
import qir_backends
from qir.ir import Array, Graph
from qir_backends.c.program import Program
from qir_backends.c.target import CTarget
from qir_backends.native.cache import load_library
from qir_backends.native.source import library_files

# In the order of `Python` in host.c.
_OBJECTS = np.ndarray, np.dtype(np.float32), True, False
_FUNCTIONS = "PyEval_SaveThread", "PyEval_RestoreThread", "Py_IncRef", "PyLong_AsVoidPtr"


class Library:
    """`call(*inputs, *outputs)` runs batches, and says whether the inputs were acceptable.

    It is valid while this object lives. Outputs are float32 reals or, if `stored`, integers.
    """

    def __init__(self, graph: Graph, target: CTarget, threads: int, *, stored: bool) -> None:
        self._graph, self._target, self._stored = graph, target, stored
        self._library = library = load_library(self._key(), target.compiler_flags, self._files)
        functions = (getattr(ctypes.pythonapi, name) for name in _FUNCTIONS)
        addresses = [*map(id, _OBJECTS), *(ctypes.cast(f, ctypes.c_void_p) for f in functions)]
        python = (ctypes.c_void_p * len(addresses))(*addresses)
        library.qir_open.restype = ctypes.c_void_p
        team = library.qir_open(python, max(threads, 1))
        if not team:
            raise MemoryError("no memory for the arena of the native model")
        self._team = ctypes.c_void_p(team)
        weakref.finalize(self, _close, library, self._team, os.getpid()).atexit = False  # type: ignore[misc,unused-ignore]
        prototype = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
        method = ctypes.addressof(ctypes.c_char.in_dll(library, "qir_method"))
        self.call: Callable[..., bool] = new_function(method, team, None)

    @cached_property
    def program(self) -> Program:
        return Program.of(self._graph, self._target, whole_layers=True)

    def layer_seconds(self) -> Array:
        """The time of each layer of `program` in one run."""
        seconds = np.zeros(len(self.program.bodies))
        self._library.qir_profile(self._team, ctypes.c_void_p(seconds.ctypes.data))
        return seconds

    def _files(self) -> dict[str, bytes]:
        return library_files(self.program, stored=self._stored)

    def _key(self) -> bytes:
        """Identifies the library without generating it, unless a plugin has a hand in that."""
        digest = hashlib.sha256(_generator_digest())
        graph, nodes = self._graph, self._graph.nodes
        makers = {type(self._target), *(type(node.op) for node in nodes)}
        if any(maker.__module__.split(".")[0] not in ("qir", "qir_backends") for maker in makers):
            _feed(digest, tuple(self._files().values()))
            return digest.digest()
        _feed(digest, (object.__basicsize__, self._target, self._stored))
        _feed(digest, ([x.name for x in graph.outputs.values()]))
        for node in nodes:
            declared = (node.type.dtype, node.type.step, node.type.zero)
            operands = [x.name for x in node.inputs]
            _feed(digest, (node, operands, declared, tuple(node.op.attributes().values())))
        return digest.digest()


def _feed(digest: Any, value: object) -> None:
    if isinstance(value, tuple):
        digest.update(b"(%d" % len(value))
        for item in value:
            _feed(digest, item)
    elif isinstance(value, np.ndarray):
        digest.update(f"{value.dtype.str}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).data)
    else:
        digest.update(value if isinstance(value, bytes) else f"{value!r},".encode())


@cache
def _generator_digest() -> bytes:
    core, backends = Path(qir.__file__).parent, Path(qir_backends.__file__).parent
    folders = core / "ir", core / "ops", backends / "c", backends / "native"
    paths = sorted(p for folder in folders for p in folder.rglob("*") if p.suffix in (".py", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _close(library: ctypes.CDLL, team: ctypes.c_void_p, process: int) -> None:
    if os.getpid() == process:  # a forked child has none of the threads
        library.qir_close(team)
