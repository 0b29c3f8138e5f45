"""From a graph to text."""

from dataclasses import MISSING
from pathlib import Path
from typing import Any

import numpy as np

from qir.ir import Array, Form, Graph, Node, Role
from qir.ir.sources import Constant, Input
from qir.options import options_of
from qir.text.literals import VERSION, checksum, spell_array, spell_name, spell_text

INLINE_ELEMENTS = 16


def format_graph(graph: Graph) -> str:
    """Text that holds the whole model: its large arrays follow the layers."""
    printer = _Printer(graph, checksums=False)
    arrays = [f"array {spell_name(k)} = {spell_array(a)}" for k, a in printer.arrays.items()]
    return _joined(printer.header, printer.body, arrays)


def format_outline(graph: Graph) -> str:
    """Text to look at, without the large arrays."""
    printer = _Printer(graph, checksums=True)
    note = ["# The @arrays are left out. For a whole model, write to a file."]
    return _joined(printer.header, printer.body, note if printer.arrays else [])


def format_files(graph: Graph, path: Path) -> dict[Path, bytes]:
    """The text for `path`, and the file of large arrays that goes beside it, if there are any."""
    printer = _Printer(graph, checksums=True)
    files = {}
    if printer.arrays:
        from safetensors.numpy import save

        # With both suffixes, it never replaces a checkpoint that has the model's name.
        beside = path.with_name(f"{path.name}.safetensors")
        printer.header.append(f"arrays {spell_text(beside.name)}")
        files[beside] = save(printer.arrays)
    return {path: _joined(printer.header, printer.body).encode(), **files}


def _joined(*sections: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


class _Printer:
    def __init__(self, graph: Graph, checksums: bool) -> None:
        self._checksums = checksums
        self.arrays: dict[str, Array] = {}
        self._bodies: dict[Graph, str] = {}
        self.header = [f"qir {VERSION}", f"graph {spell_name(graph.name)}", *self._meta(graph)]
        self.body = self._statements(graph)

    def _meta(self, graph: Graph) -> list[str]:
        return [f"meta {spell_name(k)} = {self._value(v, k)}" for k, v in graph.meta.items()]

    def _statements(self, graph: Graph) -> list[str]:
        lines = []
        for node in graph.nodes:
            for body in node.op.attributes().values():
                if isinstance(body, Graph) and body not in self._bodies:
                    lines += self._block(body)
            lines.append(self._node(node))
        for name, node in graph.outputs.items():
            alias = "" if name == node.name else f" = {spell_name(node.name)}"
            lines.append(f"output {spell_name(name)}{alias}")
        return lines

    def _block(self, body: Graph) -> list[str]:
        name = body.name
        while name in self._bodies.values():
            name += "_"
        self._bodies[body] = name
        inside = (f"    {line}" for line in (*self._meta(body), *self._statements(body)))
        return [f"body {spell_name(name)} {{", *inside, "}"]

    def _node(self, node: Node) -> str:
        op, name = node.op, node.name
        arguments = [spell_name(operand.name) for operand in node.inputs]
        if isinstance(op, Constant):
            arguments.append(self._value(op.stored, name))
        else:
            for key, option in options_of(op).items():
                value = getattr(op, key)
                in_type = isinstance(op, Input) and key == "shape"
                if not in_type and not _is_default(value, option.default):
                    arguments.append(f"{key}={self._value(value, f'{name}.{key}')}")
        line = f"{spell_name(name)} = {op.name}({', '.join(arguments)}) : {node.type}"
        properties = [
            f"{key}={self._value(array, f'{name}.{key}')}"
            for key, array, default in (("step", node.type.step, 1), ("zero", node.type.zero, 0))
            if op.form is not Form.SELECT and not _is_default(array, default)
        ]
        if node.origin != name:
            properties.append(f"origin={spell_name(node.origin)}")
        if node.role is not Role.LAYER:
            properties.append(f"role={node.role}")
        return f"{line} {{{', '.join(properties)}}}" if properties else line

    def _value(self, value: Any, key: str) -> str:
        if isinstance(value, Graph):
            return spell_name(self._bodies[value])
        if isinstance(value, np.ndarray):
            return spell_array(value) if value.size <= INLINE_ELEMENTS else self._refer(value, key)
        if isinstance(value, tuple | list):
            items = ", ".join(self._value(item, f"{key}.{i}") for i, item in enumerate(value))
            alike = {type(item) for item in value} in ({int}, {float})
            return f"[{items}]" if alike else f"({items})"
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool):
            return str(value).lower()
        return spell_text(value) if isinstance(value, str) else repr(value)

    def _refer(self, array: Array, key: str) -> str:
        while key in self.arrays or key == "__metadata__":  # which safetensors reserves
            key += "_"
        self.arrays[key] = array = np.ascontiguousarray(array)
        return f"@{spell_name(key)}" + (f":{checksum(array)}" if self._checksums else "")


def _is_default(value: Any, default: Any) -> bool:
    if default is MISSING:
        return False
    if isinstance(value, np.ndarray) or isinstance(default, np.ndarray):
        return np.array_equal(value, default)
    return bool(repr(value) == repr(default))  # which tells -0.0 from 0.0
