"""A program as a loaded library."""

from __future__ import annotations

import ctypes
import hashlib
import weakref
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import qir
import qir_backends
from qir.ir import Array, Graph
from qir_backends.c.identity import digest
from qir_backends.c.program import Program
from qir_backends.c.target import CTarget
from qir_backends.native.cache import load_library
from qir_backends.native.source import library_files

_FUNCTIONS = (  # in the order of `qir_python` in binding.c
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_DecRef",
    "PyBool_FromLong",
    "PyLong_AsVoidPtr",
    "PyTuple_GetItem",
    "PyTuple_New",
    "PyTuple_SetItem",
    "PyObject_Vectorcall",
)
_NEW_ARRAY = 93  # the place of `PyArray_New` in the table that every NumPy extension imports


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@cache
def _python_addresses() -> list[Any]:
    pointer = ctypes.c_void_p
    functions = (ctypes.cast(getattr(ctypes.pythonapi, name), pointer).value for name in _FUNCTIONS)
    opened = _python_function(
        "PyCapsule_GetPointer", ctypes.POINTER(pointer), ctypes.py_object, pointer
    )
    numpy_api = opened(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    return [id(np.ndarray), id(np.dtype(np.float32)), numpy_api[_NEW_ARRAY], *functions]


class Library:
    """Outputs are float32 reals or, if `stored`, integers. With a `stack`, the graph's first axis
    holds so many samples, and a batch must be a multiple of that."""

    def __init__(
        self, graph: Graph, target: CTarget, threads: int, *, stored: bool = False, stack: int = 0
    ) -> None:
        self._graph, self._target, self._stored = graph, target, stored
        self._stack = stack
        self._program = cache(partial(Program.of, graph, target, whole_layers=True))
        self._library = library = load_library(self._key(), target.compiler_flags, self._files)
        addresses = _python_addresses()
        (ctypes.c_void_p * len(addresses)).in_dll(library, "qir_python")[:] = addresses
        library.qir_open.restype = ctypes.c_void_p
        self._team = ctypes.c_void_p(library.qir_open(min(max(threads, 1), 2**16)))
        if not self._team:
            raise MemoryError("no memory for the arena of the native model")
        weakref.finalize(self, library.qir_close, self._team).atexit = False
        self._state = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("qir_state", library))
        # fill(*inputs, *outputs) runs batches, and says whether the inputs were acceptable.
        self.fill: Callable[..., bool] = self._function("qir_fill", self)

    def shortcut(self, fallback: Callable[..., Any]) -> Callable[..., Any]:
        """`fallback`, which must keep this library alive, but with no Python for small batches."""
        return self._function("qir_shortcut", fallback)

    def reset(self) -> None:
        self._state(self._team, None, None)

    def save_state(self) -> list[Array]:
        """In a form that does not depend on the target."""
        memory = np.zeros(self.program.state.bytes, np.uint8)
        self._state(self._team, memory.ctypes.data, None)
        return self.program.state.read(memory)

    def restore_state(self, saved: list[Array]) -> None:
        memory = self.program.state.image(saved)
        self._state(self._team, None, memory.ctypes.data)

    def _function(self, name: str, companion: object) -> Callable[..., Any]:
        pointer, anything = ctypes.c_void_p, ctypes.py_object
        new = _python_function("PyCFunction_NewEx", anything, pointer, anything, pointer)
        method = ctypes.addressof(ctypes.c_char.in_dll(self._library, name))
        function: Callable[..., Any] = new(method, (self._team.value, companion), None)
        return function

    @property
    def program(self) -> Program:
        return self._program()

    def layer_seconds(self) -> Array:
        """The time of each layer of `program` in one run."""
        seconds = np.zeros(len(self.program.bodies))
        self._library.qir_profile(self._team, ctypes.c_void_p(seconds.ctypes.data))
        return seconds

    def _files(self) -> dict[str, bytes]:
        return library_files(self.program, stored=self._stored, stack=self._stack)

    def _key(self) -> bytes:
        """Identifies the library without generating it, unless a plugin has a hand in that."""
        makers = {type(self._target), *_ops_in(self._graph)}
        if any(maker.__module__.split(".")[0] not in ("qir", "qir_backends") for maker in makers):
            return digest(*self._files().values()).encode()
        options = object.__basicsize__, self._target, self._stored, self._stack
        return digest(_generator_digest(), options, self._graph, self._graph.nodes).encode()


def _ops_in(graph: Graph) -> set[type]:
    bodies = (node.op.body for node in graph.nodes if isinstance(node.op, qir.ops.Scan))
    return {type(node.op) for node in graph.nodes}.union(*map(_ops_in, bodies))


@cache
def _generator_digest() -> bytes:
    core, backends = Path(qir.__file__).parent, Path(qir_backends.__file__).parent
    folders = core / "ir", core / "ops", backends / "c", backends / "native"
    paths = sorted(p for folder in folders for p in folder.rglob("*") if p.suffix in (".py", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
