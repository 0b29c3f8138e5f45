"""Recognise what sources spell with several ops, in a graph that is otherwise complete."""

from functools import partial

from qir import Graph, rewrite
from qir.integer_forms import find_masks
from qir_frontends.builder.idioms.activations import activation_rule, merge_clips, skip_clip
from qir_frontends.builder.idioms.broadcasts import delay_broadcast
from qir_frontends.builder.idioms.gates import soften_gates
from qir_frontends.builder.idioms.linear import (
    absorb_padding,
    attach_bias,
    drop_straight_through,
    merge_slices,
)
from qir_frontends.builder.idioms.lookups import absorb_dense
from qir_frontends.builder.idioms.loops import keep_last_step
from qir_frontends.builder.idioms.norms import drop_peak, merge_norm, merge_softmax
from qir_frontends.builder.idioms.pools import absorb_pool_padding
from qir_frontends.builder.idioms.rounding import merge_rounding
from qir_frontends.builder.idioms.selections import selection_rule
from qir_frontends.builder.idioms.spectra import find_spectra
from qir_frontends.builder.idioms.staircases import merge_staircases
from qir_frontends.builder.idioms.weights import find_integer_weights


def recognise(graph: Graph) -> None:
    """One sweep of each rule. The plain functions decide from the whole graph, not from a match."""
    rewrite(graph, delay_broadcast)
    sweep = partial(rewrite, graph, repeat=False)
    sweep(merge_norm, merge_softmax, drop_peak)
    find_masks(graph)
    sweep(drop_straight_through, activation_rule(), merge_rounding)
    merge_staircases(graph)
    sweep(merge_clips, skip_clip, selection_rule())
    soften_gates(graph)
    sweep(attach_bias, absorb_dense, absorb_padding, merge_slices)
    rewrite(graph, absorb_pool_padding, keep_last_step)
    find_spectra(graph)
    find_integer_weights(graph)
