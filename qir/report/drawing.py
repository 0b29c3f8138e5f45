"""The small pictures in the report's table, as inline SVG."""

import math
from collections.abc import Sequence

from qir.accuracy.fidelity import BINS
from qir.ir import Graph, Node
from qir.summary import layers_of

ROW_HEIGHT = 26  # as in the style sheet, so that the lanes of neighbouring rows meet
_LANE_WIDTH, _MOST_LANES = 12, 12


def bars(values: Sequence[float], kind: str) -> str:
    """A small bar chart. Beyond `BINS` values, each bar is the greatest of a few."""
    group = math.ceil(len(values) / BINS)
    heights = [max(values[i : i + group]) for i in range(0, len(values), group)]
    top = max(heights) or 1
    outline = "".join(f"V{18 - max(18 * h / top, h > 0):.1f}h1" for h in heights)
    return (
        f'<svg class="bars {kind}" viewBox="0 0 {len(heights)} 18" preserveAspectRatio="none">'
        f'<path d="M0 18{outline}V18"/></svg>'
    )


def lanes(graph: Graph) -> list[str]:
    """The graph as one strip for each layer: a value keeps its lane until its last reader."""
    layers = layers_of(graph)
    last_reader = {x: node for node in layers for x in node.variables}
    held: dict[Node, int] = {x: i for i, x in enumerate(graph.inputs[:_MOST_LANES])}
    strips, widest = [], len(held)
    for node in layers:
        arriving = {x: held[x] for x in node.variables if x in held}
        held = {x: lane for x, lane in held.items() if last_reader.get(x, node) is not node}
        own = min(set(range(_MOST_LANES + 1)) - set(held.values()))
        x, middle = _across(own), ROW_HEIGHT // 2
        path = [f"M{_across(lane)} 0V{ROW_HEIGHT}" for lane in held.values()]
        path += [f"M{_across(n)} 0Q{_across(n)} {middle} {x} {middle}" for n in arriving.values()]
        if node in last_reader and own < _MOST_LANES:  # further values go undrawn
            held[node] = own
            path.append(f"M{x} {middle}V{ROW_HEIGHT}")
        dot = f'<circle class="{letter_class(node)}" cx="{x}" cy="{middle}" r="4"/>'
        strips.append(f'<path d="{"".join(path)}"/>{dot}')
        widest = max(widest, own + 1)
    size = f'width="{widest * _LANE_WIDTH}" height="{ROW_HEIGHT}"'
    return [f'<svg class="lanes" {size}>{strip}</svg>' for strip in strips]


def letter_class(node: Node) -> str:
    groups = {"C": "weighted", "F": "weighted", "Q": "rounding", "R": "rounding"}
    return groups.get(node.letter, "other")


def _across(lane: int) -> int:
    return lane * _LANE_WIDTH + _LANE_WIDTH // 2
