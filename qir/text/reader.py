"""From text to a graph."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qir.errors import GraphError, ModelError, unknown
from qir.files import WEIGHTS, protect
from qir.ir import F32, Array, DType, Floats, Form, Graph, Ints, Node, Op, Role, TensorType
from qir.ir.arrays import frozen
from qir.ir.sources import Constant, Input
from qir.ir.verify import verify_node, verify_state
from qir.options import Word, coerce, options_of, require_all
from qir.source import Mistake, Source, brief
from qir.text.literals import VERSION, checksum, is_number
from qir.text.migration import migrate
from qir.text.syntax import (
    Arguments,
    Block,
    Definition,
    Directive,
    Reference,
    Statement,
    Type,
    Value,
    parse_statements,
)

# What each directive looks like.
_USAGE = {
    "graph": "graph NAME",
    "meta": "meta KEY = VALUE",
    "arrays": 'arrays "FILE.safetensors"',
    "array": "array KEY = [...]",
    "output": "output NAME, or output NAME = VALUE",
}
_PROPERTIES = {"step": Floats, "zero": Ints, "origin": str, "role": Role}


def parse_graph(source: Source, ops: Mapping[str, type[Op]], folder: Path | None = None) -> Graph:
    """The verified graph that `source` spells. Its file of arrays, if any, lies in `folder`."""
    try:
        return _Reader(ops, folder).read(parse_statements(source.text), len(source.text.rstrip()))
    except Mistake as mistake:
        raise source.error(ModelError, str(mistake), mistake.offset or 0) from None


def read_graph(path: Path, ops: Mapping[str, type[Op]]) -> Graph:
    """The verified graph in a `.qir` file."""
    return parse_graph(Source.read(path, ModelError), ops, path.parent)


class _Reader:
    def __init__(self, ops: Mapping[str, type[Op]], folder: Path | None) -> None:
        self._ops, self._folder = ops, folder
        self._graph = Graph()
        self._nodes: dict[str, Node] = {}
        self._outputs: dict[str, Node] = {}
        self._bodies: dict[str, Graph] = {}
        self._arrays: dict[str, Array] = {}
        self._array_file: str | None = None

    def read(self, statements: list[Statement], end: int) -> Graph:
        _check_version(statements[0] if statements else None)
        return self._read(statements[1:], end)

    def _read(self, statements: list[Statement], end: int) -> Graph:
        # Arrays come before what reads them, and outputs after, wherever they are written.
        order = {"arrays": 0, "array": 1, "output": 3}
        for statement in sorted(
            statements,
            key=lambda s: order.get(s.keyword.content, 2) if isinstance(s, Directive) else 2,
        ):
            try:
                if isinstance(statement, Directive):
                    self._directive(statement)
                elif isinstance(statement, Block):
                    self._body(statement)
                else:
                    self._define(statement)
            except (Mistake, GraphError, ArithmeticError) as error:
                offset = error.offset if isinstance(error, Mistake) else None
                raise Mistake(str(error), statement[0].at if offset is None else offset) from None
        if not self._graph.inputs or not self._outputs:
            missing = "`output NAME`" if self._graph.inputs else "`x = input() : f32[4]`"
            raise Mistake(f"the text ends with no line such as {missing}; is it cut short?", end)
        self._graph.set_outputs(self._outputs)
        try:
            verify_state(self._graph)
        except GraphError as error:
            raise Mistake(str(error), end) from None
        migrate(self._graph)
        return self._graph

    def _body(self, block: Block) -> None:
        name = str(block.name.content)
        if block.keyword.content != "body" or name in self._bodies:
            raise Mistake("write this as `body NAME { ... }`, with a name that no other body has")
        inner = _Reader(self._ops, self._folder)
        inner._arrays, inner._array_file, inner._bodies = (
            self._arrays,
            self._array_file,
            self._bodies,
        )
        inner._graph.name = name
        self._bodies[name] = inner._read(block.statements, block.name.at)

    def _directive(self, directive: Directive) -> None:
        keyword, name, value = (
            directive.keyword.content,
            str(directive.subject.content),
            directive.value,
        )
        if keyword not in _USAGE:
            raise Mistake(f"{unknown('directive', keyword, _USAGE)} A layer is `name = op(...)`")
        if keyword != "output" and (value is None) == (keyword in ("meta", "array")):
            raise Mistake(f"write this as: {_USAGE[keyword]}")
        if keyword == "output":
            if name in self._outputs:
                raise Mistake(f"there is already an output {name!r}", directive.subject.at)
            self._outputs[name] = self._named(value or directive.subject)
        elif keyword == "graph":
            self._graph.name = name
        elif keyword == "arrays":
            self._load_arrays(name)
        elif keyword == "array" and value:
            self._arrays[name] = self._typed(value, Array, name)
        elif value:
            self._graph.meta[name] = _plain(self._typed(value, Any, name))

    def _load_arrays(self, name: str) -> None:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        if self._folder is None:
            raise Mistake("text that is in no file cannot have a file of arrays")
        try:
            path = self._folder / name
            if not path.resolve().is_relative_to(self._folder.resolve()):
                raise Mistake(f"{brief(name)} is outside the model's folder; move it there")
            if not path.is_file():
                raise Mistake(f"{path} is missing; it must be kept beside the model")
            protect(path, WEIGHTS)
            self._arrays |= load_file(path)
        except (SafetensorError, OSError, ValueError, TypeError, RuntimeError) as error:
            raise Mistake(f"cannot read the arrays in {brief(name)}: {error}") from None
        for array in self._arrays.values():
            array.flags.writeable = False  # so that the graph shares it, with no copy
        self._array_file = name

    def _define(self, definition: Definition) -> None:
        name, op_name = str(definition.name.content), definition.op.content
        if not name or name in self._nodes:
            raise Mistake(f"{name!r} is already defined" if name else "a name cannot be empty")
        if op_name not in self._ops:
            raise Mistake(unknown("op", op_name, self._ops), definition.op.at)
        cls, (dtype, shape, meaning) = self._ops[op_name], self._declared(definition.type)
        origin, role = meaning.pop("origin", None), meaning.pop("role", None)
        if cls is Constant:
            stored = self._stored(definition.arguments, dtype, shape)
            node = self._graph.constant(stored, name, dtype, **meaning)
        else:
            if issubclass(cls, Input) and shape is None:
                raise Mistake("an input needs a type with a shape: `x = input() : f32[4]`")
            given = {"shape": shape} if issubclass(cls, Input) else {}
            op = self._op(cls, definition.arguments, given)
            operands = [self._operand(x, name) for x in definition.arguments.positional]
            node = self._graph.add(op, *operands, name=name, dtype=dtype, **meaning)
        if node.name != name:  # an unnamed constant took it
            self._graph.rename(self._graph[name], name)
            self._graph.rename(node, name)
        if definition.type:
            found = node.type
            wanted = TensorType(dtype, found.shape if shape is None else shape, **meaning)
            inferred = node.op.form is Form.SELECT and not meaning
            if str(found) != str(wanted) or (not inferred and found != wanted):
                raise Mistake(
                    f"{node} gives {found}, not the type written; correct that or leave it out",
                    definition.type.dtype.at,
                )
        self._graph.mark(node, origin, role)
        verify_node(node)
        self._nodes[name] = node

    def _declared(self, written: Type | None) -> tuple[DType, Any, dict[str, Any]]:
        if written is None:
            return F32, None, {}
        try:
            dtype = DType.parse(written.dtype.content)
        except GraphError as error:
            raise Mistake(str(error), written.dtype.at) from None
        shape = written.shape and self._typed(written.shape, tuple[int, ...], "a shape")
        braces = written.meaning or Arguments([], {})
        if braces.positional or (dtype.is_float and braces.named.keys() & {"step", "zero"}):
            raise Mistake("braces follow an integer type: {step=0.5, zero=3}", written.dtype.at)
        return dtype, shape, self._named_values(braces, _PROPERTIES, "property")

    def _op(self, cls: type[Op], arguments: Arguments, given: dict[str, Any]) -> Op:
        hints = {name: o.hint for name, o in options_of(cls).items() if name not in given}
        attributes = given | self._named_values(arguments, hints, f"attribute of {cls.name}:")
        require_all(cls, attributes)
        return cls(**attributes)

    def _named_values(self, arguments: Arguments, hints: Any, what: str) -> dict[str, Any]:
        for name, (key, _) in arguments.named.items():
            if name not in hints:
                raise Mistake(unknown(what, name, hints), key.at)
        return {str(n): self._typed(v, hints[n], n) for n, (_, v) in arguments.named.items()}

    def _stored(self, arguments: Arguments, dtype: DType, shape: Any) -> Array:
        if len(arguments.positional) != 1 or arguments.named:
            raise Mistake("const takes one array or number: `w = const([1, 2]) : i8`")
        (value,) = arguments.positional
        stored: Array = self._typed(value, Array, "a constant")
        if dtype.is_float:
            with np.errstate(over="ignore"):
                stored = frozen(stored, np.float32)
        elif stored.dtype.kind not in "iu":
            stored = self._typed(value, Ints, f"a constant of {dtype}")
        flat = shape is not None and stored.ndim <= 1 and stored.size == TensorType(F32, shape).size
        return stored.reshape(shape) if flat else stored

    def _operand(self, value: Value, reader: str) -> Node:
        """A value by its name, or a float constant written in place."""
        content = value.content
        is_literal = isinstance(content, Word) and is_number(content) and content not in self._nodes
        if isinstance(content, str) and not is_literal:
            return self._named(value)
        node = self._graph.constant(
            self._stored(Arguments([value], {}), F32, None), f"{reader}.const"
        )
        verify_node(node)
        return node

    def _named(self, value: Value) -> Node:
        if not isinstance(value.content, str):
            raise Mistake("expected the name of a value", value.at)
        if value.content not in self._nodes:
            raise Mistake(unknown("value", value.content, self._nodes), value.at)
        return self._nodes[value.content]

    def _typed(self, value: Value, hint: Any, what: str) -> Any:
        content = self._content(value)
        if hint is Graph:
            if not isinstance(content, str) or content not in self._bodies:
                raise Mistake(unknown("body", str(content), self._bodies), value.at)
            return self._bodies[content]
        try:
            return coerce(content, hint, what)
        except Mistake as mistake:
            raise Mistake(str(mistake), value.at) from None

    def _content(self, value: Value) -> Any:
        if isinstance(value.content, list):
            return [self._content(item) for item in value.content]
        if not isinstance(value.content, Reference):
            return value.content
        key, expected = value.content
        if not self._arrays:
            raise Mistake(
                f"@{key} is nowhere: this text is cut short, or was printed without its arrays; "
                "write the model with -o FILE.qir",
                value.at,
            )
        if key not in self._arrays:
            raise Mistake(unknown("array", key, self._arrays), value.at)
        array = self._arrays[key]
        if expected and self._array_file and expected != str(checksum(array)):
            raise Mistake(
                f"{self._array_file} is not the file that was written with this text: @{key} "
                "differs. Restore it or, to accept the change, delete the number after the name",
                value.at,
            )
        return array


def _check_version(first: Statement | None) -> None:
    if not isinstance(first, Directive) or first.keyword.content != "qir" or first.value:
        raise Mistake(f"a model starts with the line `qir {VERSION}`", first[0].at if first else 0)
    if (version := first.subject.content) != str(VERSION):
        message = f"this is version {brief(version)} of the text form, and qir reads {VERSION}"
        raise Mistake(f"{message}; update qir", first.subject.at)


def _plain(value: Any) -> Any:
    """`value` with tuples for its arrays, as `Graph.meta` holds them."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
