"""The native backend as a user meets it: calls, threads, the cache and the compiler."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import get_args

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import DataError, ToolError, UnsupportedError
from qir.ir import BIPOLAR, I32, DType, Graph
from qir.ir.rounding import Rounding
from qir_backends.c.host import Host
from qir_backends.native import cache as cache_module
from qir_backends.native.backend import NativeBackend
from tests.c.harness import trying_inputs
from tests.c.networks import I8, I16, U8, Network
from tests.support.random_graphs import random_inputs, random_integer_graph


def perceptron(seed=0):
    net = Network(seed)
    return net.finish(net.rescale(net.dense(net.rescale(net.dense(net.input((40,)), 24)), 7)))


def convolutions():
    net = Network(0)
    return net.finish(net.depthwise(net.residual(net.input((24, 24, 32)))))


def batch(graph, samples):
    return random_inputs(graph, samples)["x"]


@pytest.mark.parametrize(("make", "threads"), [(perceptron, 1), (convolutions, 3)])
def test_any_batch_gives_the_reference_reals(make, threads):
    graph = make()
    native, reference = qir.build(graph, "native", threads=threads), qir.build(graph, "numpy")
    x = batch(graph, 37)
    forms = x[:1], x[:5], x, x[0], x[::2], np.float64(x[:2]), x[:2].tolist()
    for given in (*forms, pickle.loads(pickle.dumps(x[:1]))):
        np.testing.assert_array_equal(native(given), reference(given), strict=True)
    np.testing.assert_array_equal(native(x=x[:1]), reference(x[:1]))


def test_steps_and_zero_points_may_change_from_row_to_row():
    graph, rows = Graph(), np.repeat([1, 2, 5], [20, 9, 6])[:, None]
    x = graph.input("x", (35, 85), I16, step=rows / np.arange(3, 88), zero=rows * np.arange(85))
    graph.set_outputs({"y": x})
    given = np.float32(np.random.default_rng(0).normal(0, 99, (2, 35, 85)))
    np.testing.assert_array_equal(
        qir.build(graph, "native")(given), qir.build(graph, "numpy")(given)
    )


def test_results_are_the_callers_own():
    run, x = qir.build(perceptron(), "native"), batch(perceptron(), 2)
    first = run(x[:1])
    kept = first.copy()
    assert not np.array_equal(run(x[1:]), kept)
    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize("compiler", ["cc", "cc -ffast-math"])
def test_bad_data_is_refused(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    run = qir.build(perceptron(), "native")
    for samples, bad in product((1, 20), (np.nan, np.inf, -np.inf)):
        x = batch(perceptron(), samples)
        x[-1, 33] = bad
        with pytest.raises(DataError, match=f"sample {samples - 1} .* (NaN|an infinity)"):
            run(x)
    with pytest.raises(DataError, match="40"):
        run(np.zeros((1, 41), np.float32))


def test_inputs_round_as_the_reference_does_on_and_beside_every_tie():
    graph, rng = Graph(), np.random.default_rng(0)
    types = [(U8, 100), (I8, [-3, 0, 7]), (I16, 0), (I32, 5), (BIPOLAR, 0), (DType("u", 40), 9)]
    cases = [(*kind, "half_even") for kind in types] + [(I8, 1, r) for r in get_args(Rounding)]
    inputs = {}
    for dtype, zero, rounding in cases:
        step = rng.uniform(0.01, 3, 3)
        op = ops.Input((100, 3), rounding=rounding)
        node = graph.add(op, dtype=dtype, step=step, zero=zero)
        ties = np.float32((np.arange(-300, 300) / 2).reshape(6, 100, 1) * step)
        extremes = np.float32(rng.choice([-3e38, -1e10, -5e6, -0.0, 1e-40, 5e6, 1e10], (1, 100, 3)))
        ordinary = np.float32(rng.normal(0, 100, (4, 100, 3)))
        near = np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)
        inputs[node.name] = np.concatenate([ties, *near, extremes, ordinary])
    graph.set_outputs({x.name: x for x in graph.inputs})
    expected = qir.build(graph, "numpy").trace(inputs)
    for name, got in qir.build(graph, "native").trace(inputs).items():
        np.testing.assert_array_equal(got, expected[name], err_msg=name)


@pytest.mark.parametrize("target", ["host", "portable"])
def test_runs_and_traces_equal_the_reference(target):
    graph = random_integer_graph(5, 12)
    inputs = trying_inputs(graph)
    native, reference = qir.build(graph, "native", target=target), qir.build(graph, "numpy")
    np.testing.assert_equal(native.run(inputs), reference.run(inputs))
    np.testing.assert_equal(native.trace(inputs), reference.trace(inputs))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_python_threads_and_forked_children_can_share_a_runner():
    graph = convolutions()
    run, x = qir.build(graph, "native", threads=2), batch(graph, 64)
    expected = qir.build(graph, "numpy")(x)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(np.concatenate(list(pool.map(run, x[:, None]))), expected)
    if not (child := os.fork()):
        os._exit(not np.array_equal(run(x), expected))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_call_can_run():
    graph = convolutions()
    run, x = qir.build(graph, "native", threads=2), batch(graph, 64)
    expected, done = run(x[:2]), threading.Event()

    def keep_running():
        while not done.is_set():
            run(x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_running)
        children = []
        for _ in range(5):
            time.sleep(0.003)
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                os._exit(not np.array_equal(run(x[:2]), expected))
            children.append(child)
        done.set()
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 5


@pytest.mark.parametrize("backend", ["native", "c", "numpy", "onnxruntime", "torch"])
def test_a_used_runner_can_be_pickled(backend):
    if backend == "torch":
        pytest.importorskip("torch")
    run, x = qir.build(perceptron(), backend), batch(perceptron(), 3)
    expected = run(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run))(x), expected)


def test_without_posix_the_automatic_choice_is_numpy(monkeypatch):
    monkeypatch.delattr(os, "getuid")
    monkeypatch.delattr(os, "uname")
    monkeypatch.setattr("qir.accuracy.running._WORTH_BUILDING", 0)
    graph, x = perceptron(), batch(perceptron(), 3)
    with pytest.raises(UnsupportedError, match="POSIX"):
        qir.build(graph, "native")
    assert qir.evaluate(graph, (x, qir.build(graph, "numpy")(x).argmax(1))).top1 == 100


def test_a_cached_library_is_as_the_linker_left_it(cache, monkeypatch):
    build, built = cache_module._build, []

    def record(command, files, library):
        build(command, files, library)
        built.append(library.read_bytes())

    monkeypatch.setattr(cache_module, "_build", record)
    qir.build(perceptron(), "native")
    assert [path.read_bytes() for path in cache.iterdir()] == built


def test_the_cache_is_private_reused_and_told_apart_by_weights(cache, monkeypatch):
    x = batch(perceptron(), 1)
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: qir.build(perceptron(), "native"), range(2)))
    assert not np.array_equal(qir.build(perceptron(1), "native")(x), runs[0](x))
    assert [path.suffix for path in cache.iterdir()] == [".so", ".so"]
    assert cache.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(cache_module, "_build", None)
    np.testing.assert_array_equal(qir.build(perceptron(), "native")(x), runs[1](x))


def test_a_truncated_library_is_built_again(cache):
    expected = qir.build(perceptron(), "native")(batch(perceptron(), 1))
    (library,) = cache.iterdir()
    whole = library.read_bytes()
    library.unlink()  # the loaded one must stay as it is
    library.write_bytes(whole[:5000])
    np.testing.assert_array_equal(
        qir.build(perceptron(), "native")(batch(perceptron(), 1)), expected
    )
    assert library.stat().st_size == len(whole)


def test_a_cache_that_others_can_write_is_not_used(cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    assert qir.build(perceptron(), "native")(batch(perceptron(), 1)).shape == (1, 7)
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CC": "no-such-compiler"}, "no-such-compiler.*not found"),
        ({"CC": "", "PATH": ""}, "needs a C compiler.*install gcc"),
        ({"CC": "false"}, "false failed"),
    ],
)
def test_a_missing_or_failing_compiler_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ToolError, match=message):
        qir.build(perceptron(), "native")


def test_the_profile_accounts_for_every_layer():
    graph = perceptron()
    profile = NativeBackend().bench(graph, Host(), 1)
    dense = [row for row in profile["layers"] if row["ops"].startswith("dense")]
    assert [row["operations"] for row in dense] == [40 * 24, 24 * 7]
    assert sum(row["share"] for row in profile["layers"]) == pytest.approx(1, abs=0.01)
