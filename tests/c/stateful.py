"""Integer programs with state and with loops, in the forms that take different paths in C."""

import numpy as np

from qir import ops
from qir.ir import DType
from tests.cortex_m.networks import Network

U8 = DType.parse("u8")


class Stateful(Network):
    """States are plain inputs until `finish`, so that layers can be scaled on random ones."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.next = {}

    def state(self, shape, dtype="u8", zero=0):
        return self.graph.input("s", shape, DType.parse(dtype), zero=zero)

    def add(self, op, *operands):
        return self.graph.add(op, *operands)

    def rows(self, x, start, stop=None, axis=0):
        starts, stops = [0] * len(x.shape), list(x.shape)
        starts[axis], stops[axis] = start, stop or x.shape[axis]
        return self.add(ops.Slice(starts, stops, [1] * len(x.shape)), x)

    def delay(self, x, kept, axis=0):
        """The window of `kept` earlier frames and `x`."""
        shape = (*x.shape[:axis], kept, *x.shape[axis + 1 :])
        state = self.state(shape, str(x.type.dtype), x.type.zero)
        window = self.add(ops.Concat(axis), state, x)
        self.next[state] = self.rows(window, x.shape[axis], axis=axis)
        return window

    def finish(self, *outputs):
        named = {f"y{i}": node for i, node in enumerate(outputs)}
        for i, (state, following) in enumerate(self.next.items()):
            initial = self.pick(0, 3, self.rng.integers(0, 9, state.shape))
            self.graph.update(state, ops.State(state.shape, next=f"next{i}", initial=initial))
            named[f"next{i}"] = following
        self.graph.set_outputs(named)
        return self.graph


def delay_lines(seed):
    """Time as rows, read by a dilated, a depthwise and a flattening layer, and by the caller."""
    net = Stateful(seed, (1 + seed % 2, 1, 6), "u8", 9)
    window = net.delay(net.x, 6)
    x = net.rescale(
        net.linear(window, 20, (len(range(0, window.shape[0], 3)), 1), dilations=(3, 1))
    )
    x = net.rescale(net.linear(net.delay(x, 4 * x.shape[0]), 20, (5, 1), groups=20), zero=range(20))
    window = net.delay(x, 3 * x.shape[0])
    flat = net.add(ops.Reshape((window.type.size,)), window)
    return net.finish(net.rescale(net.linear(flat, 5)), window)


def channels_first(seed):
    """Time as the last axis, as PyTorch has it, and a state that is stored transposed."""
    net = Stateful(seed, (5, 1), "i8")
    window = net.add(ops.Transpose((1, 0)), net.delay(net.x, 4, axis=1))
    x = net.rescale(net.linear(net.add(ops.Reshape((1, 5, 5)), window), 8, (1, 5)))
    state = net.state((8, 3))
    old = net.add(ops.Reshape((1, 3, 8)), net.add(ops.Transpose((1, 0)), state))
    window = net.add(ops.Concat(1), old, x)
    kept = net.add(ops.Reshape((3, 8)), net.rows(window, 1, axis=1))
    net.next[state] = net.add(ops.Transpose((1, 0)), kept)
    taps = net.add(ops.Slice((0, 0, 0), (1, 4, 8), (1, 3, 1)), window)
    return net.finish(net.rescale(net.linear(window, 4, (1, 4))), taps, net.delay(x, 1, axis=1))


def exchanges(seed):
    """States that swap, share a next value, hold the input, are outputs, or are read late."""
    net = Stateful(seed, (3, 2, 4))
    a, b, c, d, e, f = (net.state((3, 2, 4)) for _ in range(6))
    mixed = net.rescale(net.linear(c, 4, (3, 1), pads=(1, 0, 1, 0)), net.x)
    late = net.rescale(net.linear(mixed, 4), c, d)
    net.next = {a: b, b: a, c: mixed, d: mixed, e: net.x, f: late}
    return net.finish(a, mixed, net.rescale(late, e), net.add(ops.Reshape((24,)), f))


def cell(seed, width=7, inputs=5):
    """One step of a gated recurrence, with a wide second state."""
    net = Stateful(seed, (inputs,), "u8", 100)
    hidden, memory = net.state((width,), "i8"), net.state((width,), "i16")
    sums = net.rescale(net.linear(net.x, width), net.linear(hidden, width), dtype="i12")
    table = ops.Table(np.linspace(0, 4095, 65).astype(int), -2048, 6)
    gate = net.graph.add(table, sums, dtype=DType.parse("u12"))
    kept = net.graph.add_exact(ops.Mul(), gate, memory)
    net.next[memory] = net.rescale(kept, sums, dtype="i16", shift=30)
    net.next[hidden] = net.rescale(net.next[memory], dtype="i8")
    return net.finish(net.next[hidden])


def loops(seed, steps=6):
    """A loop in each direction, one of which starts from a state and hands its last on."""
    net, body = Stateful(seed, (steps, 3)), cell(seed)
    sequence = net.rescale(net.linear(net.x, 5), zero=100)
    first = net.graph.constant(np.arange(7), "first", DType.parse("i8"))
    memory = net.state((7,), "i16")

    def scan(result, reverse):
        op, dtype = ops.IntScan(body, result, reverse), body.outputs[result].type.dtype
        return net.graph.add(op, sequence, first, memory, dtype=dtype)

    net.next[memory] = scan("next0", False)
    both = net.add(ops.Concat(1), scan("y0", False), scan("y0", True))
    return net.finish(net.rescale(net.linear(both, 4)), scan("next1", False))


PROGRAMS = [
    *((make, 0) for make in (delay_lines, channels_first, exchanges, cell, loops)),
    (delay_lines, 1),
]
