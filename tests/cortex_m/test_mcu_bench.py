"""`qir bench` on the Cortex-M targets, their limits, and the models that they are measured on."""

import json
import re

import pytest

import qir
from benchmarks.cortex_m import PEERS, program
from benchmarks.models import MODELS
from qir.cli import main
from qir.errors import BudgetError, PipelineError, ToolError
from qir.ops import Linear
from qir.plugins.registry import Registry
from qir_backends.c.cortex_m.bench import compile_firmware, run_checked
from qir_backends.c.cortex_m.emulator import M0, M4, M7, M33, M55, Firmware
from qir_backends.c.cortex_m.target import CortexM0, CortexM4, CortexM7, CortexM33, CortexM55
from qir_backends.c.host import Host
from qir_backends.c.program import Program, operations
from qir_backends.c.target import Portable
from qir_backends.c.vectors import random_vector
from tests.cortex_m.networks import Network


@pytest.fixture
def graph():
    net = Network(0, (16, 16, 4))
    x = net.x
    for name, filters in (("narrow", 4), ("wide", 64), ("heavy", 128)):
        sums = net.linear(x, filters, (3, 3), strides=(1 + (name == "heavy"),) * 2)
        net.graph.rename(sums, name)
        x = net.rescale(sums)
    return net.finish(x)


def firmware_of(folder, body, core=M4):
    source = folder / "model.c"
    source.write_text(f"void entry(unsigned char *arena) {{ {body} }}")
    return Firmware(source, "entry", core, ["-O2"])


@pytest.mark.parametrize("core", [M4, M7, M33, M55], ids=lambda core: core.cpu)
def test_instructions_are_counted_exactly(arm_tools, tmp_path, core):
    loop = '__asm__ volatile("ldr r0, [r0]\\n1: subs r0, #1\\nbne 1b" ::: "r0", "cc");'
    counts = (1, 1000, 1_234_567)
    runs = firmware_of(tmp_path, loop, core).run([n.to_bytes(4, "little") for n in counts])
    overheads = {run.instructions - 2 * n for run, n in zip(runs, counts, strict=True)}
    assert len(overheads) == 1 and 0 < overheads.pop() < 10


def test_the_stack_is_measured(arm_tools, tmp_path):
    body = "volatile char local[1000]; local[0] = *arena;"
    assert 1000 <= firmware_of(tmp_path, body).run([bytes(8)])[0].stack_bytes <= 1016


@pytest.mark.parametrize(
    ("body", "core", "message"),
    [
        ("arena[8] = 0;", M4, "outside its arena"),
        ("*(volatile int *)(arena + *arena) = 0;", M0, "faulted"),
    ],
)
def test_stray_accesses_are_caught(arm_tools, tmp_path, body, core, message):
    with pytest.raises(ToolError, match=message):
        firmware_of(tmp_path, body, core).run([bytes([1] * 8)])


def test_a_wrong_output_is_caught(arm_tools, tmp_path, graph):
    built, vector = Program.of(graph, CortexM4()), random_vector(graph)
    vector.outputs["y0"].flat[5] ^= 1
    with pytest.raises(ToolError, match=r"1 of \d+ elements of 'y0' differ"):
        run_checked(compile_firmware(built, M4, tmp_path), built, [vector])


@pytest.mark.parametrize("target", [CortexM4(), CortexM0(), CortexM7(), CortexM33(), CortexM55()])
def test_the_command_reports_totals_and_layers(arm_tools, tmp_path, capsys, graph, target):
    qir.save(graph, tmp_path / "model.qir")
    assert not main(["bench", str(tmp_path / "model.qir"), "--target", target.name, "--json"])
    found, cost = json.loads(capsys.readouterr().out), target.cost(graph)
    assert [layer["name"] for layer in found["layers"]] == ["narrow", "wide", "heavy"]
    for key in ("instructions", "flash_bytes"):
        assert sum(layer[key] for layer in found["layers"]) == pytest.approx(found[key], rel=0.02)
    assert found["flash_bytes"] <= cost.flash_bytes <= 1.05 * found["flash_bytes"]
    assert cost.arena_bytes < found["ram_bytes"] <= cost.arena_bytes + target.stack_bytes


@pytest.mark.parametrize("target", [Host(), Portable()])
def test_flash_includes_the_code_by_default(arm_tools, tmp_path, target):
    net = Network(0, (8, 8, 4))
    graph = net.finish(net.rescale(net.linear(net.rescale(net.linear(net.x, 8, (3, 3))), 4)))
    built, _ = compile_firmware(Program.of(graph, target), M0, tmp_path).sizes()
    assert built <= target.cost(graph).flash_bytes <= built + 3000


def test_missing_tools_are_named_with_their_packages(monkeypatch, graph):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(
        ToolError, match="gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"
    ):
        CortexM4().bench(graph, 1)


def test_limits_name_the_layers_at_fault(tmp_path, graph):
    cost = CortexM4().cost(graph)
    ram, flash = cost.arena_bytes + CortexM4.stack_bytes, cost.flash_bytes
    qir.compile(graph, "", target=f"cortex-m4(ram={ram},flash={flash})")
    with pytest.raises(BudgetError, match=r"of RAM.*'heavy'"):
        qir.compile(graph, "", target=f"cortex-m4(ram={ram - 1})")
    with pytest.raises(BudgetError, match=r"of flash.*largest layers are 'heavy'"):
        qir.save(graph, tmp_path / "model.c", target=f"cortex-m4(flash={flash - 1})")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "size"),
    [("64k", 2**16), ("64KB", 2**16), ("'64 KiB'", 2**16), ("1.5M", 3 * 2**19), ("900", 900)],
)
def test_sizes_take_units(text, size):
    assert Registry().create("target", f"cortex-m4(ram={text})").ram == size


@pytest.mark.parametrize("options", ["ram=0", "flash=-5", "ram=64q", "flash=1.5", "favor=fast"])
def test_bad_options(graph, options):
    with pytest.raises(PipelineError, match=options.partition("=")[0]):
        qir.compile(graph, "", target=f"cortex-m4({options})")


@pytest.mark.parametrize("name", PEERS)
def test_half_the_instructions_of_cmsis_nn_in_less_ram(arm_tools, zoo, tmp_path, name):
    graph, peer = program(name, "int8-fast"), PEERS[name]
    found = CortexM4().bench(graph, 1)
    assert found["instructions"] <= peer.m4_instructions / 2
    assert found["flash_bytes"] <= 1.1 * peer.flash_bytes
    assert found["ram_bytes"] <= peer.arena_bytes / (1 if name == "ad01" else 2)

    helium = CortexM55().bench(graph, 1)
    assert helium["instructions"] <= peer.m55_instructions / 2
    assert helium["ram_bytes"] <= peer.arena_bytes / (1 if name == "ad01" else 2)

    portable = Program.of(graph, CortexM0())
    firmware = compile_firmware(portable, M0, tmp_path)
    (run,) = run_checked(firmware, portable, [random_vector(graph)])
    assert run.instructions <= peer.m0_instructions
    integer_helpers = r"mem(cpy|set|move)|__aeabi_(u?[il]div(mod)?|lmul|lasr|llsl|llsr)"
    for symbol, size in firmware.symbols().items():
        assert size or re.fullmatch(integer_helpers, symbol)


@pytest.mark.parametrize("name", ["hwgq_cifar", "cnv_w1a1"])
def test_few_bit_models_fit_a_small_part(arm_tools, zoo, tmp_path, name):
    graph = qir.compile(qir.load(MODELS[name].path), "fold,fixpoint")
    built = Program.of(graph, CortexM4())
    firmware = compile_firmware(built, M4, tmp_path)
    (run,) = run_checked(firmware, built, [random_vector(graph)])
    macs = sum(operations(x) for x in graph.nodes if isinstance(x.op, Linear))
    assert run.instructions <= 0.5 * macs
    assert firmware.sizes()[0] <= 256_000
    assert built.plan.arena_bytes + run.stack_bytes <= 64_000
