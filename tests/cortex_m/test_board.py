"""`qir board`, against QEMU's serial port and against boards that misbehave."""

import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import qir
from qir.cli import main
from qir_backends.c.component.harness import ESCAPE, START
from qir_backends.c.cortex_m.emulator import GCC
from tests.c.stateful import delay_lines, loops
from tests.cortex_m.firmware import LINK, MACHINE, QEMU, VECTORS
from tests.cortex_m.networks import Network

MAIN = """
#include "net.h"
#define REGISTER(address) (*(volatile uint32_t *)(address))
enum { DATA = 0x40004000, STATUS = DATA + 4, CONTROL = DATA + 8, DIVIDER = DATA + 16 };

static NET_ARENA(arena);
static int read_byte(void) { return REGISTER(STATUS) & 2 ? RECEIVED((int)REGISTER(DATA)) : -1; }
static void write_byte(uint8_t b) { while (REGISTER(STATUS) & 1) {} REGISTER(DATA) = SENT(b); }
static uint32_t read_cycles(void) { return REGISTER(0x40028018); }

int main(void)
{
    REGISTER(DIVIDER) = 16;
    REGISTER(CONTROL) = 3;
    (void)REGISTER(DATA); /* QEMU stops listening to a disabled UART, until this is read */
    for (const char *c = "booting qir"; *c;) write_byte((uint8_t)*c++);
#ifdef NET_STATE
    static NET_STATE(state);
    net_serve(state, arena, read_byte, write_byte, read_cycles);
#else
    net_serve(arena, read_byte, write_byte, read_cycles);
#endif
}
"""


def network(seed=0):
    """Its layers are streamed row by row, and its second stores 4 bits."""
    net = Network(seed, (12, 6, 2))
    x = net.x
    for name, filters, dtype in (("narrow", 4, "u8"), ("wide", 32, "u4"), ("last", 3, "i16")):
        sums = net.linear(x, filters, (3, 3), pads=(1, 1, 1, 1))
        net.graph.rename(sums, name)
        x = net.rescale(sums, dtype=dtype)
    return net.finish(x)


@pytest.fixture
def board(arm_tools, tmp_path):
    """Starts QEMU on the firmware of a graph, and yields the arguments of `qir board` for it."""

    @contextmanager
    def start(graph, target="cortex-m4", edit=str, flags=(), sent="x", received="x"):
        qir.save(graph, tmp_path / "net.qir")
        source, _ = qir.save(graph, tmp_path / "net.c", target=target, format="c(harness=true)")
        source.write_text(edit(source.read_text()))
        (tmp_path / "main.c").write_text(MAIN + VECTORS)
        flags = *MACHINE, *LINK, *flags, f"-DSENT(x)=({sent})", f"-DRECEIVED(x)=({received})"
        subprocess.run([GCC, *flags, "-O1", "main.c", "net.c"], cwd=tmp_path, check=True)
        command = [*QEMU, "-serial", "pty", "-icount", "shift=5", "-kernel", "a.out"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as qemu:
            try:
                port = re.search(r"/dev/\S+", qemu.stdout.readline())[0]
                yield ["board", str(tmp_path / "net.qir"), port]
            finally:
                qemu.kill()

    return start


def test_samples_are_checked_and_layers_timed(board, tmp_path, capsys):
    # Bytes that mean something on the line must arrive as data.
    samples = np.random.default_rng(0).choice([START, ESCAPE, 10, 13, 0, 255], (5, 12, 6, 2))
    np.save(tmp_path / "x.npy", samples)
    with board(network(), "cortex-m4(favor=size)") as command:
        assert not main([*command, "--data", str(tmp_path / "x.npy"), "--samples", "4", "--json"])
        found = json.loads(capsys.readouterr().out)
        qir.save(network(1), tmp_path / "net.qir")
        assert main(command) == 2
    assert "runs a model with the hash" in capsys.readouterr().err
    cycles = {layer["name"]: layer["cycles"] for layer in found["layers"]}
    assert (found["samples"], found["target"]) == (4, "cortex-m4")
    assert 0 < cycles["narrow"] < cycles["wide"] < found["cycles"] == sum(cycles.values())


@pytest.mark.parametrize("make", [delay_lines, loops])
def test_a_model_with_state_starts_from_a_reset_each_time(board, capsys, make):
    with board(make(0), "portable") as command:
        assert not main([*command, "--samples", "9"])
        assert not main(command)
    assert "cycles" in capsys.readouterr().out


def damaged(source):
    """With one word of the second layer's weights changed."""
    return re.sub(
        r"(wide_\w+\[\d+\] QIR_ALIGNED QIR_CONSTANT = \{\n)\d+(,\d{6})",
        r"\g<1>77\2",
        source,
        count=1,
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"edit": damaged}, "sample 0, .* first layer that differs is 'wide' .* 'y0' are wrong"),
        ({"flags": ["-DQIR_BEFORE_LAYER(i)=if (i) __builtin_trap()"]}, "fell silent"),
        ({"sent": "x == 10 ? 13 : x"}, "answer was damaged"),
        ({"received": "({ static int n; int b = x; ++n == 99 ? b ^ 128 : b; })"}, "changed bytes"),
    ],
)
def test_a_wrong_board_is_named(board, capsys, fault, message):
    with board(network(), **fault) as command:
        assert main([*command, "--timeout", "10"]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(("text", "message"), [(b"", "sent nothing"), (b"tick\n", "tick")])
def test_a_board_that_does_not_answer_is_an_error(tmp_path, capsys, text, message):
    qir.save(network(), tmp_path / "net.qir")
    (near, far), done = os.openpty(), threading.Event()

    def babble():
        while not done.wait(0.01):
            with suppress(OSError):
                os.write(near, text)

    (thread := threading.Thread(target=babble)).start()
    try:
        assert main(["board", str(tmp_path / "net.qir"), os.ttyname(far), "--timeout", "1"]) == 2
    finally:
        done.set()
        thread.join()
        os.close(near)
        os.close(far)
    assert message in capsys.readouterr().err


def test_a_missing_port_is_named(tmp_path, capsys):
    qir.save(network(), tmp_path / "net.qir")
    assert main(["board", str(tmp_path / "net.qir"), str(tmp_path / "ttyNone")]) == 2
    assert "cannot use the serial port" in capsys.readouterr().err
