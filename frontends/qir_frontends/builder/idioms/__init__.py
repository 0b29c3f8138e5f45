"""Recognise what sources spell with several ops, in a graph that is otherwise complete."""

from qir.ir import Graph
from qir_frontends.builder.idioms.linear import attach_biases
from qir_frontends.builder.idioms.staircases import merge_staircases
from qir_frontends.builder.idioms.weights import find_integer_weights


def recognise(graph: Graph) -> None:
    merge_staircases(graph)
    attach_biases(graph)
    find_integer_weights(graph)
