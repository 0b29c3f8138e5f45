"""Which layers are most worth widening, and the overrides that would do it."""

from dataclasses import dataclass

from qir.ir import Graph, Node
from qir.ops import Linear
from qir.pipeline.context import Override
from qir.report.fidelity import Measurements
from qir.summary import layers_of

COUNT = 3


@dataclass(frozen=True)
class Advice:
    layer: str
    error_share: float  # percent
    override: Override


def worth_widening(program: Graph, measured: Measurements) -> list[Advice]:
    """The layers with weights whose results, up to the next such layer, do the most harm."""
    owners: dict[Node, Node] = {}
    shares: dict[Node, float] = {}
    narrowest: dict[Node, int] = {}
    for node in layers_of(program):
        # An accumulator is wider than the shortcut that it is added to.
        operand = max(node.variables, key=lambda x: x.type.dtype.bits)
        owner = node if isinstance(node.op, Linear) else owners.get(operand)
        if owner is None:
            continue
        owners[node] = owner
        if (fidelity := measured.layers.get(node.name)) and fidelity.error_share:
            shares[owner] = shares.get(owner, 0) + fidelity.error_share
            narrowest[owner] = min(narrowest.get(owner, 64), node.type.dtype.bits)
    advice = []
    for layer in sorted(shares, key=shares.__getitem__, reverse=True):
        widths = {"weights": layer.inputs[1].type.dtype.bits, "activations": narrowest[layer]}
        # Whichever is narrower is the one that limits the layer.
        least = min(widths.values())
        if least < 16:
            wider = 8 if least < 8 else 12 if least < 12 else 16
            options = {key: wider for key, bits in widths.items() if bits < wider}
            advice.append(Advice(layer.name, shares[layer], Override(options, layer.name)))
    return advice[:COUNT]
