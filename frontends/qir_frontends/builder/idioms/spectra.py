"""Fourier transforms, however they are spelled.

Between the steps of a spectrogram a source slices, stacks and transposes as it likes. So these
rules do not match moves: they follow the number of each element through them.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qir import Layer, Match, Trait, ops, rewrite, rule
from qir.ir import Array, Floats, Graph, Ints, Node, constant_reals, constant_values

# Of weights beside the largest. Angles that were computed in float32 err by this much, and the FFT
# then gives what the source meant.
_TOLERANCE = 1e-4
# An FFT of n numbers takes about n log2(n) products. They are of 32 bits, and no vector unit shares
# them, so a layer must have this many times more.
_FFT_COST = 4
_MOST_MOVES = 16


def find_spectra(graph: Graph) -> None:
    rewrite(graph, _layer_as_fft, _square_of_root, _merge_power, _merge_bands, repeat=False)


class _Elements(NamedTuple):
    """Which element of `source`, counted in order, each element of another node is `gain` times."""

    source: Node[ops.Stft]
    numbers: Ints
    gain: float = 1.0


def _traced(node: Node[Any], depth: int = _MOST_MOVES) -> _Elements | None:
    """Follow moves and scales back to an STFT. The signs of its parts are left out, since the
    caller squares them."""
    op = node.op
    if isinstance(op, ops.Stft):
        return _Elements(node, np.arange(node.type.size).reshape(node.shape))
    if not (depth and node.has(Trait.AFFINE | Trait.MOVES)) or isinstance(op, ops.Pad):
        return None
    if not (first := node.variables and _traced(node.variables[0], depth - 1)):
        return None
    if node.has(Trait.AFFINE):
        scale, shift = op.affine(node)
        sizes = np.unique(scale if first.source.op.power else np.abs(scale))
        is_gain = len(sizes) == 1 and sizes[0] > 0 and not shift.any()
        return first._replace(gain=first.gain * sizes[0]) if is_gain else None
    # Each operand of a concatenation takes its share of the depth, which bounds the work.
    others = [_traced(x, depth // len(node.inputs)) for x in node.inputs[1:]]
    if not (parts := _of_one_transform([first, *others])) or node.inputs[0].is_constant:
        return None
    return first._replace(numbers=op.compute(*(x.numbers[None] for x in parts))[0])


def _of_one_transform(found: list[_Elements | None]) -> list[_Elements]:
    """All of `found`, if they have one source and one gain; and otherwise none."""
    parts = [x for x in found if x]
    is_one = len(parts) == len(found) and len({(x.source, x.gain) for x in parts}) == 1
    return parts if is_one else []


def _picked(graph: Graph, source: Node, numbers: Ints) -> Node | None:
    """The elements of `source` that `numbers` count, by a choice along each axis and a change of
    layout; or None, with the graph unchanged, if that cannot give them."""
    places = np.unravel_index(numbers.ravel(), source.shape)
    chosen = [index[np.sort(np.unique(index, return_index=True)[1])] for index in places]
    if len(chosen[2]) * len(chosen[1]) * len(chosen[0]) != numbers.size:  # features may repeat
        chosen[2] = places[2][(places[0] == places[0][0]) & (places[1] == places[1][0])]
    block = np.ravel_multi_index(np.ix_(*chosen), source.shape)
    for order in ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)):
        if np.array_equal(block.transpose(order).ravel(), numbers.ravel()):
            y = source
            for axis, indices in enumerate(chosen):
                if not np.array_equal(indices, np.arange(source.shape[axis])):
                    y = graph.add(ops.Take(axis, indices), y, name=f"{source.name}.bins")
            if order != (0, 1, 2):
                y = graph.add(ops.Transpose(order), y, name=f"{source.name}.layout")
            return ops.reshaped(graph, y, numbers.shape)
    return None


def _squared(node: Node) -> Node | None:
    return ops.squared(node) if node.is_float else None


@rule(Layer(ops.Mul | ops.Power, where=_squared))
def _square_of_root(graph: Graph, match: Match) -> Node | None:
    """`abs(z) ** 2` takes a root only to undo it."""
    root = match.root.inputs[0]
    if not (isinstance(root.op, ops.Power) and root.op.exponent == 0.5):
        return None
    (total,) = root.inputs
    is_energy = isinstance(total.op, ops.Add | ops.Sum) and all(map(_squared, total.inputs))
    return total if is_energy else None


@rule(Layer(ops.Add | ops.Sum))
def _merge_power(graph: Graph, match: Match) -> Node | None:
    """The sum of the squares of each bin's two parts."""
    total = match.root
    found = [_traced_square(x) for x in total.inputs]
    if not (terms := _of_one_transform(found)) or terms[0].source.op.power:
        return None
    if isinstance(total.op, ops.Sum):
        summed = np.moveaxis(terms[0].numbers, total.op.axes, range(len(total.op.axes)))
        pairs = summed.reshape(-1, *total.shape)
    else:
        pairs = np.stack(np.broadcast_arrays(*(x.numbers for x in terms)))
    if len(pairs) != 2:
        return None
    source = terms[0].source
    real, imaginary = np.where(pairs[0] % 2, pairs[::-1], pairs)
    # The last bin has no imaginary part, and neither has the first, which can stand for it.
    is_last = real % source.type.channels == source.type.channels - 2
    is_paired = (imaginary == real + 1) | (is_last & (imaginary % source.type.channels == 1))
    if (real % 2).any() or not is_paired.all():
        return None
    op = replace(source.op, window=source.op.window * terms[0].gain, power=True)
    power = graph.add(op, *source.inputs, name=f"{source.name}.power")
    return _or_undone(graph, _picked(graph, power, real // 2))


def _traced_square(node: Node, depth: int = _MOST_MOVES) -> _Elements | None:
    """As `_traced`, for the squares of a transform's elements."""
    if base := _squared(node):
        return _traced(base)
    if not (depth and isinstance(node.op, ops.Move)) or isinstance(node.op, ops.Pad):
        return None
    inner = _traced_square(node.inputs[0], depth - 1)
    return inner and inner._replace(numbers=node.op.compute(inner.numbers[None])[0])


def _or_undone(graph: Graph, result: Node | None) -> Node | None:
    """`result`. A rule that declines must leave no node behind."""
    if result is None:
        graph.remove_dead()
    return result


def _as_matrix(layer: Node) -> Floats | None:
    """The weights of a layer that mixes only channels."""
    op, weights = layer.op, layer.inputs[1]
    if isinstance(op, ops.Conv):
        is_plain = op.groups == 1 and max(op.strides) == 1 and not any(op.pads)
        if not (is_plain and weights.shape[1:3] == (1, 1)):
            return None
    return constant_reals(weights).reshape(weights.shape[0], -1)


def _has_float_weights(node: Node) -> bool:
    return node.is_float and node.inputs[1].is_float and not node.is_constant


@rule(Layer(ops.Linear, where=_has_float_weights))
def _merge_bands(graph: Graph, match: Match) -> Node | None:
    """A filter bank on the powers, which then never have to be stored."""
    layer = match.root
    found = _traced(layer.inputs[0])
    if not found or not (op := found.source.op).power or op.bands.size:
        return None
    frames, bins = np.divmod(found.numbers, op.bins)
    columns = bins.reshape(-1, bins.shape[-1])[0]
    matrix = _as_matrix(layer)
    if matrix is None or matrix.min() < 0 or (bins != columns).any() or np.ptp(frames, -1).any():
        return None
    bands = np.zeros((len(matrix), op.bins))
    np.add.at(bands.T, columns, matrix.T * found.gain)
    y = graph.add(replace(op, bands=bands), *found.source.inputs, name=f"{layer.name}.bands")
    picked = _picked(graph, y, frames[..., :1] * len(bands) + np.arange(len(bands)))
    return _or_undone(graph, picked and _with_bias(graph, picked, layer))


def _with_bias(graph: Graph, x: Node, layer: Node) -> Node:
    has_bias = len(layer.inputs) > 2 and constant_reals(layer.inputs[2]).any()
    return graph.add(ops.Add(), x, layer.inputs[2], name=f"{layer.name}.biased") if has_bias else x


def _slides_over_samples(layer: Node) -> bool:
    """Whether a layer's filters each meet a run of one signal."""
    op, shape = layer.op, layer.inputs[1].shape
    if isinstance(op, ops.Conv):
        is_flat = op.strides[0] == max(op.dilations) == op.groups == shape[1] == shape[3] == 1
        return is_flat and not (op.pads[0] or op.pads[2])
    return True


@rule(Layer(ops.Linear, where=lambda node: _has_float_weights(node) and _slides_over_samples(node)))
def _layer_as_fft(graph: Graph, match: Match) -> Node | None:
    """Layers whose filters are a window times cosines and sines. Each half may have its own."""
    x, op = match.root.inputs[0], match.root.op
    taps = match.root.inputs[1].type.size // match.root.type.channels
    siblings = [
        reader
        for reader in graph.readers(x)
        if type(reader.op) is type(op)
        and reader.op.attributes() == op.attributes()
        and reader.inputs[1].shape[1:] == match.root.inputs[1].shape[1:]
        and _has_float_weights(reader)
    ]
    count = sum(layer.type.channels for layer in siblings)
    # A window may be shorter than the transform, which then pads it to a power of two.
    sizes = {n for n in (taps, 1 << (taps - 1).bit_length()) if _fft_pays(n, count * taps)}
    if not sizes or not _is_narrow_band(match.root):
        return None
    filters = np.concatenate([constant_reals(y.inputs[1]).reshape(-1, taps) for y in siblings])
    if not (found := next(filter(None, (_as_fourier(filters, n) for n in sorted(sizes))), None)):
        return None
    window, features, signs = found
    if not _fft_pays(len(window), len(np.unique(features)) * taps):  # filters repeat, or are dead
        return None

    length, hop, pads = x.shape[-1], len(window), (0, 0)
    if isinstance(op, ops.Conv):
        length, hop, pads = x.shape[1], op.strides[1], (op.pads[1], op.pads[3])
    signal = ops.reshaped(graph, x, (x.type.size // length, length))
    if any(pads := (pads[0], pads[1] + len(window) - taps)):
        signal = graph.add(ops.Pad((0, pads[0]), (0, pads[1])), signal, name=f"{x.name}.padded")
    spectrum = graph.add(ops.Stft(window=window, hop=hop), signal, name=f"{match.root.name}.fft")
    start = 0
    for layer in siblings:
        own = slice(start, start := start + layer.type.channels)
        y = graph.add(ops.Take(2, features[own]), spectrum, name=f"{layer.name}.bins")
        if (signs[own] < 0).any():
            y = graph.add(ops.Mul(), y, graph.constant(signs[own]), name=f"{layer.name}.signed")
        graph.substitute(layer, _with_bias(graph, ops.reshaped(graph, y, layer.shape), layer))
    return match.root


def _fft_pays(size: int, products: int) -> bool:
    """Whether there is an FFT of `size` that is faster than a layer with so many `products`."""
    return bool(ops.fft_radices(size)) and products > _FFT_COST * size * math.log2(size)


def _is_narrow_band(layer: Node) -> bool:
    """A quick test that trained weights fail: a Fourier filter's energy lies in a few bins."""
    filters = constant_values(layer.inputs[1]).reshape(layer.type.channels, -1)
    energies = np.sort(np.abs(np.fft.rfft(filters[len(filters) // 3])) ** 2)
    return bool(energies[-9:].sum() >= 0.9 * energies.sum())


def _as_fourier(filters: Floats, size: int) -> tuple[Floats, Ints, Array] | None:
    """The window that `filters` share, and for each the feature of an STFT that it is, and its
    sign."""
    taps, bins = filters.shape[1], size // 2 + 1
    # A cosine and a sine of one frequency add up, in squares, to the window alone.
    envelope = np.sqrt((filters**2).mean(0))
    waves = np.divide(filters, envelope, np.zeros_like(filters), where=envelope > 0)
    weights = np.fft.rfft(waves, size).view(np.float64)
    features = np.abs(weights).argmax(1)
    signs = np.sign(np.take_along_axis(weights, features[:, None], 1))
    is_zero = np.abs(filters).max(1) <= _TOLERANCE * np.abs(filters).max()
    features[is_zero], signs[is_zero] = 1, 1  # the imaginary part of the first bin is always zero
    basis = ops.fourier_basis(size, bins).reshape(-1, size)[features, :taps] * signs
    window = (filters * basis).sum(0) / np.maximum((basis**2).sum(0), _TOLERANCE)
    if np.abs(filters - window * basis).max() > _TOLERANCE * np.abs(filters).max():
        return None
    return np.pad(window, (0, size - taps)), features, signs[:, 0]
