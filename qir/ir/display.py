"""A graph as an HTML table, for notebooks."""

from collections.abc import Iterable, Mapping
from html import escape

from qir.ir.node import Node

MOST_ROWS = 200  # a notebook keeps its output in the file, and in the browser's memory


def html_table(caption: str, nodes: Iterable[Node], outputs: Mapping[str, Node]) -> str:
    layers = [node for node in nodes if not node.is_constant]
    rows = [_row("th", ["layer", "op", "operands", "type", "output"])]
    for node in layers[:MOST_ROWS]:
        operands = (str(x.type) if x.is_constant else x.name for x in node.inputs)
        output = (name for name, result in outputs.items() if result is node)
        cells = [node.name, node.op.name, ", ".join(operands), str(node.type), ", ".join(output)]
        rows.append(_row("td", cells))
    if len(layers) > MOST_ROWS:
        rows.append(_row("td", [f"and {len(layers) - MOST_ROWS} more"]))
    return f"<table><caption>{escape(caption)}</caption>{''.join(rows)}</table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    inner = "".join(f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"
