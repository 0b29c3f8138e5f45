"""State and loops in the `.c` file and in the native backend."""

import pickle

import numpy as np
import pytest

import qir
from qir.errors import DataError
from qir.runner import first_state
from qir_backends.c.code import c_type
from qir_backends.c.program import Program
from qir_backends.c.target import Portable
from qir_backends.c.vectors import random_vector
from tests.c.harness import SANITIZED, compile_and_run
from tests.c.stateful import PROGRAMS, cell, channels_first, delay_lines, loops

STEPS = 25  # several times round every ring


def reals_of(graph, steps=STEPS, seed=0):
    (x,) = graph.data_inputs
    return np.float32(random_vector(graph, seed, steps).inputs[x.name] - x.type.zero)


@pytest.mark.parametrize(("make", "seed"), PROGRAMS)
def test_two_streams_share_an_arena(tmp_path, make, seed):
    graph = make(seed)
    qir.save(graph, tmp_path / "m.c", format="c(self_test=true)")
    vectors = [random_vector(graph, stream, STEPS) for stream in (0, 1)]
    ports = [*vectors[0].inputs.values(), *vectors[0].outputs.values()]
    names = [f"p{i}" for i in range(len(ports))]
    arrays = (f"static {c_type(x.dtype)} p{i}[{x[0].size}];" for i, x in enumerate(ports))
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include <string.h>
        #include "m.h"
        static M_ARENA(arena);
        static M_STATE(even);
        static M_STATE(odd);
        {" ".join(arrays)}
        int main(void) {{
            memset(even, 77, M_STATE_BYTES);
            m_reset(even);
            if (!m_self_test(odd, arena)) return 1;
            for (int i = 0; fread(p0, sizeof p0, 1, stdin); i++) {{
                memset(arena, i, M_ARENA_BYTES);
                m_run({", ".join(names)}, i % 2 ? odd : even, arena);
                {" ".join(f"fwrite({p}, sizeof {p}, 1, stdout);" for p in names[1:])}
            }}
            return 0;
        }}
    """)
    given, wanted = (
        b"".join(
            x[step].tobytes() for step in range(STEPS) for v in vectors for x in v[side].values()
        )
        for side in (0, 1)
    )
    assert compile_and_run(tmp_path, ["main.c", "m.c"], ("-O0", *SANITIZED), given) == wanted


@pytest.mark.parametrize(("make", "seed"), PROGRAMS)
def test_native_keeps_state_as_the_reference_does(make, seed):
    graph = make(seed)
    native, reference = qir.build(graph, "native", threads=2), qir.build(graph, "numpy")
    x = reals_of(graph)
    for given in (x[:1], x[1], x[2:5], x[5:], np.float64(x[:2])):
        np.testing.assert_equal(native(given), reference(given))
    native.reset()
    reference.reset()
    np.testing.assert_equal(native(x), reference(x))


def test_one_step_of_many_streams_leaves_the_state_alone():
    graph = delay_lines(0)
    native, reference = qir.build(graph, "native"), qir.build(graph, "numpy")
    x = reals_of(graph)
    np.testing.assert_equal(native(x[:3]), reference(x[:3]))
    inputs = {"x": x, **first_state(graph, len(x))}
    np.testing.assert_equal(native.run(inputs), reference.run(inputs))
    np.testing.assert_equal(native(x[3:]), reference(x[3:]))


def test_bad_data_leaves_the_state_as_it_was():
    graph = cell(0)
    native, reference, x = qir.build(graph, "native"), qir.build(graph, "numpy"), reals_of(graph)
    for steps, step in ((1, 0), (4, 0), (4, 3), (20, 19)):
        bad = x[:steps].copy()
        bad[step, 0] = np.nan
        with pytest.raises(DataError, match="NaN"):
            native(bad)
        np.testing.assert_equal(native(x[:2]), reference(x[:2]))


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_pickled_runner_goes_on_where_it_was(backend):
    graph = delay_lines(0)
    run, x = qir.build(graph, backend), reals_of(graph)
    run(x[:9])
    np.testing.assert_equal(pickle.loads(pickle.dumps(run))(x[9:]), run(x[9:]))


def test_the_cache_tells_loops_apart_by_their_bodies():
    graph, other = loops(0), loops(0)
    body = cell(5)
    for node in other.nodes:
        if isinstance(node.op, qir.ops.IntScan):
            other.update(node, qir.ops.IntScan(body, node.op.result, node.op.reverse))
    x = reals_of(graph, 2)
    for each in (graph, other):
        np.testing.assert_equal(qir.build(each, "native")(x), qir.build(each, "numpy")(x))


@pytest.mark.parametrize(("graph", "rings"), [(delay_lines(0), 3), (channels_first(0), 2)])
def test_delay_lines_are_rings(graph, rings):
    kernels = [type(kernel).__name__ for kernel in Program.of(graph, Portable()).plan.kernels]
    assert kernels.count("Push") == rings
    assert kernels.count("Gather") <= 3  # taps, and a short window with its slice


def test_a_longer_sequence_takes_no_more_code_or_weights():
    short, long = (Program.of(loops(0, steps), Portable()) for steps in (40, 400))
    assert short.cost().weight_bytes == long.cost().weight_bytes
    assert long.cost().flash_bytes == pytest.approx(short.cost().flash_bytes, rel=0.02)
