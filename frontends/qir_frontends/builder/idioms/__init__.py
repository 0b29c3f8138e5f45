"""Recognise what sources spell with several ops, in a graph that is otherwise complete."""

from qir import Graph, rewrite
from qir_frontends.builder.idioms.activations import merge_activations, merge_clips
from qir_frontends.builder.idioms.broadcasts import delay_broadcast
from qir_frontends.builder.idioms.gates import soften_gates
from qir_frontends.builder.idioms.linear import absorb_moves, attach_biases, drop_straight_through
from qir_frontends.builder.idioms.lookups import absorb_dense
from qir_frontends.builder.idioms.loops import keep_last_step
from qir_frontends.builder.idioms.masks import mask_softmaxes
from qir_frontends.builder.idioms.norms import drop_peak, merge_norm, merge_softmax
from qir_frontends.builder.idioms.pools import absorb_pool_padding
from qir_frontends.builder.idioms.rounding import merge_roundings
from qir_frontends.builder.idioms.staircases import merge_staircases
from qir_frontends.builder.idioms.weights import find_integer_weights


def recognise(graph: Graph) -> None:
    rewrite(graph, delay_broadcast)
    rewrite(graph, merge_norm, merge_softmax, drop_peak, repeat=False)
    mask_softmaxes(graph)
    drop_straight_through(graph)
    merge_activations(graph)
    merge_roundings(graph)
    merge_staircases(graph)
    merge_clips(graph)
    soften_gates(graph)
    attach_biases(graph)
    rewrite(graph, absorb_dense)
    absorb_moves(graph)
    rewrite(graph, absorb_pool_padding, keep_last_step)
    find_integer_weights(graph)
