"""The Cortex-M targets under QEMU, beside CMSIS-NN and TFLite-Micro.

The peers' figures are for the MLPerf Tiny int8 models: CMSIS-NN at commit 99f736a6 in its fastest
configuration, built with the same compiler and counted in the same way, and the arena that
TFLite-Micro's recording allocator reports.
"""

from typing import NamedTuple

import qir
from benchmarks.models import MODELS
from qir_backends.c.cortex_m.target import CortexM0, CortexM4, CortexM55


class Peer(NamedTuple):
    m4_instructions: int
    m0_instructions: int
    m55_instructions: int
    flash_bytes: int
    arena_bytes: int


PEERS = {
    "resnet8": Peer(28_485_772, 97_550_375, 4_805_921, 100_796, 55_984),
    "kws": Peer(7_104_597, 28_995_256, 1_781_928, 51_964, 24_272),
    "vww": Peer(22_289_967, 86_866_551, 6_423_535, 267_364, 103_680),
    "ad01": Peer(570_171, 1_758_940, 146_836, 276_312, 3_984),
}
# The bytes of TFLite-Micro's arena.
STREAMING = {
    "okay_nabu": 23_424,
    "mnist_lstm_int8": 4_208,
    "dtln_int8": 5_840,
    "keyword_svdf": 15_152,
}
FEW_BIT = ("hwgq_cifar", "cnv_w1a1", "cnv_w2a2")
FAVORS = ("size", "balance", "speed")


def program(name, pipeline):
    model = MODELS[name]
    source = qir.load(model.path, **model.preprocessing)
    return qir.compile(source, pipeline, calib=model.calib.raw, target="cortex-m4")


def table(head, rows):
    print(f"| {' | '.join(head)} |\n|---|{'--:|' * (len(head) - 1)}")
    for row in rows:
        cells = (f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def m4_row(name, graph):
    own, peer = CortexM4().bench(graph, 1), PEERS[name]
    speed = own["instructions"], peer.m4_instructions
    memory = own["flash_bytes"], peer.flash_bytes, own["ram_bytes"], peer.arena_bytes
    return name, *speed, f"{speed[1] / speed[0]:.2f}", *memory


def m55_row(name, graph):
    own, peer = CortexM55().bench(graph, 1), PEERS[name]
    speed = own["instructions"], peer.m55_instructions
    memory = own["flash_bytes"], own["ram_bytes"], peer.arena_bytes
    return name, *speed, f"{speed[1] / speed[0]:.2f}", *memory


def m0_row(name, graph):
    own = CortexM0().bench(graph, 1)
    speed = own["instructions"], PEERS[name].m0_instructions
    rest = own["flash_bytes"], own["ram_bytes"], own["library_calls"]
    return name, *speed, f"{speed[1] / speed[0]:.2f}", *rest


def favor_row(name, graph):
    measured = (CortexM4(favor=favor).bench(graph, 1) for favor in FAVORS)
    return name, *(f"{own['instructions']:,} / {own['flash_bytes']:,}" for own in measured)


def few_bit_row(name, inputs, **preprocessing):
    graph = qir.compile(qir.load(MODELS[name].path, **preprocessing), "fold,fixpoint")
    own = CortexM4().bench(graph, 1)
    return name, inputs, own["instructions"], own["per_mac"], own["flash_bytes"], own["ram_bytes"]


def weighted_counts(graph, layers):
    """The instructions of the layers that have weights, within loops too."""
    total = sum(row["instructions"] for row in layers if row["per_mac"] and row["ops"] != "loop")
    scans = {x.op.loop_of(x): x for x in graph.nodes if isinstance(x.op, qir.ops.Scan)}
    for node in scans.values():
        body = node.op.body
        total += node.op.steps(node) * weighted_counts(body, CortexM4().bench(body, 1)["layers"])
    return total


def streaming_row(name):
    graph = qir.load(MODELS["kws"].path.with_name(f"{name}.tflite"))
    own = CortexM4().bench(graph, 1)
    per_mac = weighted_counts(graph, own["layers"]) / own["macs"]
    memory = own["flash_bytes"], own["arena_bytes"], own["state_bytes"], STREAMING[name]
    return name, own["instructions"], f"{per_mac:.2f}", *memory


def main():
    programs = [(name, program(name, "int8")) for name in PEERS]
    speed = ("model", "instructions", "CMSIS-NN", "ratio")
    imported = [(name, qir.load(MODELS[name].tflite("int8"))) for name in PEERS]
    for each in (programs, imported):
        table((*speed, "flash", "CMSIS-NN", "RAM", "TFLite-Micro"), (m4_row(*p) for p in each))
    for each in (programs, imported):
        table((*speed, "flash", "RAM", "TFLite-Micro"), (m55_row(*p) for p in each))
    table((*speed, "flash", "RAM", "library calls"), (m0_row(*p) for p in programs))
    head = ("model", "instructions", "weights, per MAC", "flash", "arena", "state", "TFLite-Micro")
    table(head, map(streaming_row, STREAMING))
    table(("model", *FAVORS), (favor_row(*p) for p in programs))
    inputs = {"bytes": {"scale": 1 / 255, "input_range": (0, 255)}, "reals": {}}
    table(
        ("model", "input", "instructions", "per MAC", "flash", "RAM"),
        (few_bit_row(name, kind, **inputs[kind]) for name in FEW_BIT for kind in inputs),
    )


if __name__ == "__main__":
    main()
