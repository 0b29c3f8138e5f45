"""Runs generated C, as a file or as a native library, against the NumPy backend."""

import subprocess

import numpy as np

from qir.ir.evaluate import constant_values
from qir_backends.c.code import c_type
from qir_backends.c_file import CBackend
from qir_backends.native.library import Library
from qir_backends.reference import NumpyRunner
from tests.support.random_graphs import random_inputs, worst_case_inputs

STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
SANITIZED = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def trying_inputs(graph):
    sets = random_inputs(graph), worst_case_inputs(graph)
    return {name: np.float32(np.concatenate([s[name] for s in sets])) for name in sets[0]}


def expected_outputs(graph, inputs):
    """The stored integers of each input and of each output."""
    trace = NumpyRunner(graph).trace(inputs)
    samples = len(next(iter(inputs.values())))
    outputs = [
        np.broadcast_to(x.type.stored(constant_values(x)), (samples, *x.shape))
        if x.is_constant
        else trace[x.name]
        for x in graph.outputs.values()
    ]
    return [trace[x.name] for x in graph.inputs], outputs


def check_native(graph, target, threads=1):
    inputs = trying_inputs(graph)
    _, expected = expected_outputs(graph, inputs)
    library = Library(graph, target, threads, stored=True)
    actual = [np.zeros(y.shape, y.dtype) for y in expected]
    for i in range(len(expected[0])):  # one by one, so that threads share each layer
        sample = (x[i : i + 1] for x in (*inputs.values(), *actual))
        assert library.fill(*sample)
    for name, got, wanted in zip(graph.outputs, actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, err_msg=name)
    return library


def export(graph, path, target=None):
    for file, content in CBackend().export(graph, path, target).items():
        file.write_bytes(content)


def compile_and_run(folder, sources, flags=(), given=b"", compiler=("cc",), emulator=()):
    command = [*compiler, *STRICT, *flags, *sources, "-o", "program"]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr[:3000]
    done = subprocess.run([*emulator, folder / "program"], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout


def check_files(graphs, folder, target=None, flags=("-O1", *SANITIZED), *tools):
    """Link `graphs`, by name, into one program that gives each an arena of its exact size.
    The `tools` are the last arguments of `compile_and_run`."""
    head, body, given, wanted = [], [], b"", []
    for name, graph in graphs.items():
        export(graph, folder / f"{name}.c", target)
        inputs, outputs = expected_outputs(graph, trying_inputs(graph))
        ports = [(f"p{i}", x[0]) for i, x in enumerate((*inputs, *outputs))]
        head.append(f'#include "{name}.h"')
        body += [
            f"for (int i = 0; i < {len(inputs[0])}; i++) {{ void *arena;",
            *(f"static {c_type(x.dtype)} {port}[{x.size}];" for port, x in ports),
            f"if (posix_memalign(&arena, 64, {name.upper()}_ARENA_BYTES)) return 1;",
            *(f"if (!fread({p}, sizeof {p}, 1, stdin)) return 1;" for p, _ in ports[: len(inputs)]),
            f"{name}_run({''.join(f'{port}, ' for port, _ in ports)}arena);",
            *(f"fwrite({p}, sizeof {p}, 1, stdout);" for p, _ in ports[len(inputs) :]),
            "free(arena); }",
        ]
        given += b"".join(x[i].tobytes() for i in range(len(inputs[0])) for x in inputs)
        wanted.append(b"".join(y[i].tobytes() for i in range(len(inputs[0])) for y in outputs))
    includes = ["#define _POSIX_C_SOURCE 200112L", "#include <stdio.h>", "#include <stdlib.h>"]
    lines = [*includes, *head, "int main(void) {", *body, "return 0; }", ""]
    (folder / "driver.c").write_text("\n".join(lines))
    got = compile_and_run(
        folder, ["driver.c", *(f"{name}.c" for name in graphs)], flags, given, *tools
    )
    for name, expected in zip(graphs, wanted, strict=True):
        assert got[: len(expected)] == expected, f"{name} differs from the NumPy backend"
        got = got[len(expected) :]
