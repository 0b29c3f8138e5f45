"""Every vector kernel against the NumPy backend, on random and on worst-case inputs."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import BIPOLAR, I32, DType
from qir_backends.c.neon.emulator import missing_tools
from qir_backends.c.neon.target import Neon, NeonDotProd
from qir_backends.c.program import Program
from qir_backends.c.vector import bands
from qir_backends.c.x86.target import Avx2, Avx512Zen
from tests.c.harness import check_native
from tests.c.machines import Machine
from tests.c.networks import I8, I16, U2, U8, Network, random_network
from tests.support.random_graphs import random_integer_graph


def kinds(program):
    """The name of each kernel, and of its product and that one's bases."""
    parts = (x for k in program.plan.kernels for x in (k, getattr(k, "product", None)))
    return {kind.__name__ for part in parts for kind in type(part).__mro__}


@pytest.mark.parametrize("seed", range(9))
def test_random_networks(machine, seed):
    graph = random_network(seed + 12 * len(machine.target.name))
    machine.check(graph, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(machine, seed):
    machine.check(random_integer_graph(100 + seed, 12))


@pytest.mark.parametrize(
    ("shape", "filters", "kind", "size"),
    [((16, 13, 64), 40, "i8", 4), ((16, 16, 250), 128, "i4", 4), ((18, 16, 640), 16, "i8", 2)],
)
def test_winograd_on_the_largest_sums(machine, shape, filters, kind, size):
    net = Network(0)
    graph = net.finish(net.conv(net.input(shape, zero=3), filters, kind=kind))
    kernel = machine.check(graph, threads=2).plan.kernels[-1]
    gains = {"avx2": (2, 4), "neon": (2, 4), "neon-dotprod": ()}
    if size in gains.get(machine.target.name, (4,)):
        assert kernel.size == size


@pytest.mark.parametrize(
    ("inputs", "weights"), [(U2, "bipolar"), (BIPOLAR, "bipolar"), (DType.parse("i2"), "i2")]
)
def test_lookups_on_the_largest_sums(machine, inputs, weights):
    net = Network(0)
    sums = net.conv(net.input((6, 9, 77), inputs), 70, kind=weights)
    is_faster = weights == "bipolar" or machine.target != NeonDotProd()
    assert ("Lookups" in kinds(machine.check(net.finish(sums)))) == is_faster


def test_a_few_bit_network(machine):
    net = Network(0)
    x = net.thresholds(net.conv(net.input((8, 10, 3), I32), 40, kind="i16"), U2)
    for filters in (64, 130):
        x = net.graph.add(ops.MaxPool((2, 2), strides=(2, 2)), net.conv(x, filters, kind="bipolar"))
        x = net.thresholds(x, U2)
    assert {"Longs", "Lookups"} <= kinds(machine.check(net.finish(x), threads=2))


@pytest.mark.parametrize("dtype", [U8, I8, I16])
def test_depthwise_on_the_largest_sums(machine, dtype):
    net = Network(0)
    x = net.input((7, 11, 20), dtype, zero=5)
    layers = (
        net.conv(x, 20, (k, k), groups=20, strides=(s, s)) for k, s in ((3, 1), (5, 2), (11, 2))
    )
    assert "Depthwise" in kinds(machine.check(net.finish(*layers)))


@pytest.mark.parametrize("groups", [1, 20])
@pytest.mark.parametrize(
    ("inputs", "weights", "pieces"),
    [("u16", "i16", 2), ("u8", "i20", 2), ("i24", "i8", 2), ("i28", "i17", 4)],
)
def test_wide_layers_are_cut_into_pieces(machine, inputs, weights, pieces, groups):
    net = Network(0)
    x = net.input((4, 7, 20), DType.parse(inputs), zero=5)
    sums = net.conv(x, 20, kind=weights, groups=groups)
    shift = sums.bounds.signed_bits - 8
    narrow = ops.Rescale((net.rng.integers(-99, 99, 20), 1), shift, 12345)
    program = machine.check(net.finish(net.graph.add(narrow, sums, x, dtype=I16)))
    layers = [kernel for kernel in program.plan.kernels if kernel.layer.head]
    assert len(layers) == pieces
    assert all(kernel.epilogue for kernel in layers)


@pytest.mark.parametrize("weights", ["i8", "i11"])
def test_a_wide_layer_in_front_of_thresholds_is_cut_where_that_is_faster(machine, weights):
    net = Network(0)
    sums = net.conv(net.input((6, 7, 3), I32), 40, kind=weights)
    program = machine.check(net.finish(net.thresholds(sums, U2)))
    assert ("Longs" in kinds(program)) == isinstance(machine.target, Neon)
    assert program.plan.kernels[-1].epilogue


def focus(graph, x):
    parts = [
        graph.add(ops.Slice((row, column, 0), x.shape, (2, 2, 1)), x)
        for column, row in np.ndindex(2, 2)
    ]
    return graph.add(ops.Concat(2), *parts)


def regrouped(split, order, shape):
    def moves(graph, x):
        for op in (ops.Reshape(split), ops.Transpose(order), ops.Reshape(shape)):
            x = graph.add(op, x)
        return x

    return moves


@pytest.mark.parametrize(
    ("moves", "is_skipped"),
    [
        (focus, True),
        (regrouped((4, 3, 6, 2, 6), (0, 2, 4, 1, 3), (4, 6, 36)), True),  # space to depth
        (regrouped((12, 12, 2, 3), (0, 1, 3, 2), (12, 12, 6)), True),  # channel shuffle
        (regrouped((3, 4, 2, 6, 6), (1, 3, 0, 2, 4), (4, 6, 36)), False),  # blocks of far pixels
        (lambda graph, x: graph.add(ops.Transpose((1, 0, 2)), x), False),
    ],
)
def test_a_convolution_reads_past_moves_that_only_regroup(machine, moves, is_skipped):
    net = Network(0)
    x = moves(net.graph, net.input((12, 12, 6), zero=7))
    layers = net.conv(x, 9, (3, 2), strides=(1, 2), pads=(1, 0, 2, 1)), net.conv(x, 8, (1, 1))
    nodes = machine.check(net.finish(*layers)).schedule.graph.nodes
    assert any(isinstance(x.op, ops.Transpose | ops.Concat) for x in nodes) != is_skipped


@pytest.mark.parametrize("seed", range(4))
def test_transposed_convolutions_multiply_no_spread_zeros(machine, seed):
    net = Network(seed + 4 * len(machine.target.name))
    x = net.input((net.pick(1, 4, 5), net.pick(1, 3, 6), net.pick(3, 8, 20)), zero=net.pick(0, 9))
    nodes = machine.check(
        net.finish(net.transposed(x), net.plain(net.transposed(x)))
    ).schedule.graph.nodes
    assert not any(isinstance(x.op, ops.Pad) for x in nodes)


@pytest.mark.parametrize("seed", range(2))
def test_what_follows_a_move_runs_in_vectors(machine, seed):
    net = Network(seed + 2 * len(machine.target.name))
    graph = net.finish(net.ghost(net.ghost(net.input((5, 7, 8)))))
    moves = [x.layer for x in machine.check(graph).plan.kernels if type(x).__name__ == "Gather"]
    assert not any(layer.chain or layer.output.interleave > 1 for layer in moves)


def test_winograd_keeps_its_vectors_in_front_of_a_depthwise_layer(x86):
    net = Network(0)
    x = net.rescale(net.conv(net.input((16, 15, 64)), 40), dtype=U8)
    kernels = check_native(net.finish(net.conv(x, 40, groups=40)), x86).program.plan.kernels
    (winograd,) = (kernel for kernel in kernels if type(kernel).__name__ == "Winograd")
    assert winograd.epilogue


def test_a_large_image_is_turned_channels_first(x86):
    net = Network(0)
    x = net.graph.add(ops.Transpose((2, 0, 1)), net.rescale(net.input((41, 43, 21))))
    check_native(net.finish(x), x86, threads=2)


def test_a_tile_spans_few_groups(x86):
    net = Network(0)
    graph = net.finish(net.conv(net.input((7, 7, 128)), 128, groups=8))
    assert check_native(graph, x86).program.plan.kernels[-1].tile.c <= 16


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_in_bands(machine, monkeypatch, seed):
    net = Network(seed + 6 * len(machine.target.name))
    monkeypatch.setattr(bands, "_LARGE_BYTES", 0)
    monkeypatch.setattr(bands, "_WINDOW_BYTES", net.pick(0, 8000, 20000))
    x = net.input((net.pick(29, 36, 47), net.pick(1, 6, 9), net.pick(3, 16, 20)), zero=9)
    x = net.depthwise(net.rescale(net.conv(x, net.pick(8, 24, 33), (1, 1))))
    for _ in range(2):
        x = net.pick(net.plain, net.depthwise, net.pool, net.residual, net.few_bit)(x)
    assert "Bands" in kinds(machine.check(net.finish(x), threads=1 + seed % 3))


def test_a_band_may_read_nothing_but_padding(machine, monkeypatch):
    monkeypatch.setattr(bands, "_LARGE_BYTES", 0)
    monkeypatch.setattr(bands, "_WINDOW_BYTES", 0)
    net = Network(0)
    x = net.rescale(net.conv(net.input((23, 5, 8)), 8, (1, 1)))
    graph = net.finish(net.conv(x, 8, (2, 1), strides=(3, 1), pads=(9, 0, 11, 0)))
    assert "Bands" in kinds(machine.check(graph))


def test_the_wide_tensors_of_a_mobile_block_are_never_stored(x86):
    net = Network(0)
    x = net.rescale(net.conv(net.input((160, 96, 16)), 96, (1, 1)), dtype=U8)
    expanded = x.type.size
    x = net.rescale(net.conv(x, 96, groups=96), dtype=U8)
    graph = net.finish(net.rescale(net.conv(x, 16, (1, 1)), dtype=U8))
    cost = check_native(graph, x86, threads=2).program.cost()
    assert cost.arena_bytes < expanded
    layers = (x for x in graph.nodes if isinstance(x.op, ops.Conv))
    assert all(cost.layers[x.name].weight_bytes >= x.inputs[1].type.size for x in layers)


def test_a_layer_that_is_a_little_too_wide_is_sliced(machine):
    net = Network(0)
    x = net.input((4, 7, 76), DType.parse("u16"), zero=net.rng.integers(0, 99, 76))
    sums = net.conv(x, 20, (1, 1), "i12")
    narrow = ops.Rescale((net.rng.integers(-999, 999, 20),), 27, 12345)
    program = machine.check(net.finish(net.graph.add(narrow, sums, dtype=I16)))
    heads = (kernel.layer.head for kernel in program.plan.kernels)
    widths = [x.inputs[1].shape[-1] for x in heads if x and isinstance(x.op, ops.Conv)]
    assert sorted(widths) == [12, 32, 32]


@pytest.mark.parametrize("entries", [17, 32, 33, 65, 128, 129, 256, 300])
def test_tables_of_every_length_are_looked_up(machine, entries):
    net = Network(entries)
    x = net.input((5, 9, 32), I16)
    values, bows = net.rng.integers(-9000, 9000, (2, entries))
    tables = [
        ops.Table(values, -entries << 5, 6),
        ops.Table(values // 300, 0, 7, mirrored=True),
        ops.Table(values, -entries << 6, 7, bows=bows),
        ops.Table(values // 30, 0, 6, bows=bows // 90, mirrored=True),
    ]
    machine.check(net.finish(*(net.graph.add(table, x, dtype=I16) for table in tables)))


@pytest.mark.parametrize("seed", range(3))
def test_short_tables_in_16_bit_lanes(machine, seed):
    net = Network(seed + 3 * len(machine.target.name))
    x = net.input((3, net.pick(1, 5, 7), 16))
    graph = net.finish(net.smooth(x), net.depthwise(net.smooth(x)), net.plain(net.smooth(x)))
    kernels = machine.check(graph).plan.kernels
    assert (
        "WordEpilogue" in {type(getattr(x, "epilogue", None)).__name__ for x in kernels}
    ) == machine.target.isa.word_lanes


def test_a_rescale_that_saturates_32_bits_stays_in_vectors(machine):
    net = Network(0)
    sums = net.conv(net.input((3, 5, 24)), 20, (1, 1))
    multipliers, bias = net.rng.integers(-(2**20), 2**20, (2, 20)), net.rng.integers(-999, 999, 20)
    op = ops.Rescale(tuple(multipliers), np.resize([0, 3, 5, 31, 32, 40], 20), bias)
    graph = net.finish(net.graph.add(op, sums, net.conv(sums.inputs[0], 20), dtype=I32))
    assert machine.check(graph).plan.kernels[-1].epilogue


@pytest.mark.parametrize("shift", [5, 9, 14, 15])
def test_a_steep_rescale_after_a_table_stays_in_16_bit_lanes(machine, shift):
    net = Network(shift)
    table = ops.Table(net.rng.integers(-900, 900, 33), -16 << 6, 6)
    y = net.graph.add(table, net.input((5, 9, 40), DType.parse("i12")), dtype=I16)
    multipliers = net.rng.integers(1, 2**14, 40) * net.rng.choice([-1, 1], 40)
    op = ops.Rescale((multipliers,), np.resize([shift, 15, 13], 40))
    result = net.graph.add(op, y, dtype=U8, zero=net.rng.integers(0, 99, 40))
    paired = machine.check(net.finish(result)).plan.kernels[-1].epilogue.paired
    assert result.name in {node.name for node in paired}


def test_ties_round_away_from_zero(machine):
    net = Network(0)
    op = ops.Rescale((net.rng.integers(-9, 9, 20),), 2, rounding="half_away")
    graph = net.finish(net.graph.add(op, net.input((3, 5, 20), I8), dtype=I16))
    assert machine.check(graph).plan.kernels[-1].epilogue


def is_crossed(graph, threads=1):
    """Whether Zen's kernel for the last layer crosses products. Its results are checked too."""
    if Avx512Zen().runs_here:
        check_native(graph, Avx512Zen(), threads)
    return bool(getattr(Program.of(graph, Avx512Zen()).plan.kernels[-1], "crossed", None))


@pytest.mark.parametrize(
    ("shape", "stride"), [((37, 192), 1), ((3, 22, 101), 1), ((9, 35, 130), 2), ((2, 17, 299), 1)]
)
def test_crossed_products_on_the_largest_sums(shape, stride):
    net = Network(0)
    x = net.input(shape, DType.parse("u14"), zero=300)
    sums = net.conv(x, 150, (1, 1), strides=(stride,) * 2) if shape[2:] else net.dense(x, 150)
    assert is_crossed(net.finish(net.rescale(sums)), threads=2)


def test_products_are_not_crossed_if_their_sums_outgrow_16_bits():
    net = Network(0)
    assert not is_crossed(net.finish(net.dense(net.input((37, 192), I16), 150)))


@pytest.mark.parametrize(("greatest", "crossed"), [(107, True), (108, False)])
def test_winograd_crosses_products_only_while_their_sums_fit(greatest, crossed):
    """The input has the pattern whose transform is largest, and the filters likewise."""
    net = Network(0)
    x = net.input((20, 20, 125), zero=0)
    weights = net.rng.integers(-9, 10, (72, 3, 3, 125))
    weights[:8, ..., :24], weights[-8:, ..., :24] = greatest, -greatest
    sums = net.graph.add_exact(ops.Conv(), x, net.graph.constant(weights, dtype=I8))
    graph = net.finish(sums)
    assert is_crossed(graph, threads=2) == crossed
    if Avx512Zen().runs_here:
        signs = np.resize([1, -1, -1, 1], 20)
        image = np.repeat(np.float32(np.outer(signs, signs) > 0)[None, ..., None] * 255, 125, -1)
        run = qir.build(graph, "native", target="avx512-zen")
        np.testing.assert_array_equal(run(image), qir.build(graph, "numpy")(image))


def test_pairs_of_products_do_not_saturate(x86):
    net = Network(0)
    x, weights = net.input((2,)), net.graph.constant([[127, 127]], dtype=I8)
    library = check_native(net.finish(net.graph.add_exact(ops.Dense(), x, weights)), x86)
    result = np.zeros((1, 1), np.int32)
    assert library.fill(np.full((1, 2), 255, np.float32), result)
    assert result.item() == 64770


@pytest.mark.parametrize(
    ("kind", "product"),
    [("i8", "Words"), ("halves", "Bytes"), ("i6", "ShortRuns"), ("i4", "ByteRuns")],
)
def test_avx2_uses_the_narrowest_sums_that_the_weights_allow(kind, product):
    net = Network(0)
    graph = net.finish(net.conv(net.input((5, 7, 200)), 24, (1, 1), kind))
    assert product in kinds(Program.of(graph, Avx2()))
    if Avx2().runs_here:
        check_native(graph, Avx2())


@pytest.mark.parametrize(
    ("least", "greatest", "together"), [(-128, 127, None), (-127, 127, 1), (-63, 63, 2), (-8, 7, 4)]
)
def test_neon_sums_as_many_products_in_16_bits_as_the_weights_allow(
    tmp_path, least, greatest, together
):
    net = Network(0)
    weights = net.rng.integers(least, greatest + 1, (12, 48))
    weights[0], weights[-1] = greatest, least
    sums = net.graph.add_exact(
        ops.Dense(), net.input((3, 48)), net.graph.constant(weights, dtype=I8)
    )
    graph = net.finish(sums)
    assert getattr(Program.of(graph, Neon()).plan.kernels[-1].product, "together", None) == together
    if not missing_tools():
        Machine(Neon(), tmp_path).check(graph)


@pytest.mark.skipif(Neon().runs_here or bool(missing_tools()), reason="it needs Arm64 emulation")
def test_bench_counts_arm64_instructions():
    net = Network(0)
    graph = net.finish(net.rescale(net.conv(net.input((8, 8, 64)), 64, (1, 1))))
    plain, dotted = (target.bench(graph, 1) for target in (Neon(), NeonDotProd()))
    assert dotted["macs"] / 16 < dotted["instructions"] < plain["instructions"] < plain["macs"]
    assert sum(layer["instructions"] for layer in plain["layers"]) == plain["instructions"]
