"""Cross-compile C for a Cortex-M core, and run it under QEMU, which counts its instructions."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qir.errors import ToolError

GCC = "arm-none-eabi-gcc"

_HERE = Path(__file__).parent
_GUARD = bytes(range(64, 128))  # on each side of the arena
_INSTALL = "sudo apt-get install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"
_SECONDS = 900


@dataclass(frozen=True)
class Core:
    """A processor on one of Arm's MPS boards, and the addresses that QEMU gives that board."""

    cpu: str  # as the compiler names it
    board: str
    vectors: int = 0
    code: int = 0x400  # 4 MB, less the vectors
    ram: int = 0x2000_0000  # 4 MB
    constants: int = 0x2100_0000  # 16 MB
    counters: int = 0x4002_8000  # the FPGA's registers
    megahertz: int = 25  # of its finest counter
    flags: tuple[str, ...] = ()


# QEMU has no ARMv6-M board with enough memory, and a Cortex-M3 runs the same instructions.
M0 = Core("cortex-m0plus", "mps2-an385")
M4 = Core("cortex-m4", "mps2-an386")
M7 = Core("cortex-m7", "mps2-an500", constants=0x6000_0000)
M33 = Core(
    "cortex-m33", "mps2-an505", 0x1000_0000, 0x1000_0400, 0x3800_0000, 0x8000_0000, 0x5030_2000, 20
)
M55 = Core(
    "cortex-m55",
    "mps3-an547",
    0,
    0x6000_0000,
    0x2100_0000,
    0x6100_0000,
    0x5930_2000,
    20,
    ("-mfloat-abi=hard",),
)


@dataclass(frozen=True)
class Run:
    arena: bytes
    stack_bytes: int
    instructions: int
    by_step: list[int]  # zeros, unless the build calls `harness_enter`


@dataclass(frozen=True)
class Stream:
    """What a program with state adds. Its entry takes the state first."""

    reset: str
    state_bytes: int


def missing_tools() -> str | None:
    """What to install before anything here can work, if anything."""
    missing = [tool for tool in (GCC, "qemu-system-arm") if not shutil.which(tool)]
    if not missing and not Path(_tool(GCC, "-print-file-name=libc.a")).is_file():
        missing = ["newlib"]
    if not missing:
        return None
    return f"measuring a Cortex-M needs {' and '.join(missing)}; on Debian or Ubuntu: {_INSTALL}"


class Firmware:
    """One C file, compiled in its own folder. `entry` is its function that takes an arena."""

    def __init__(
        self,
        source: Path,
        entry: str,
        core: Core,
        flags: Sequence[str],
        compiler: str = GCC,
        stream: Stream | None = None,
    ) -> None:
        self._folder, self._entry, self._core = source.parent, entry, core
        self._stream = stream
        self._machine = [f"-mcpu={core.cpu}", "-mthumb", *core.flags]
        self._machine += [flag for flag in flags if flag.startswith("-m")]
        _tool(
            compiler, *self._machine, "-c", source.name, "-o", "model.o", *flags, cwd=self._folder
        )

    def sizes(self) -> tuple[int, int]:
        """The flash and the static RAM of the model and the library functions that it calls."""
        kept = [f"-Wl,-u,{self._stream.reset}"] if self._stream else []
        self._link("alone.elf", f"-Wl,-e,{self._entry}", *kept)
        report = _tool("arm-none-eabi-size", "alone.elf", cwd=self._folder)
        text, data, bss = map(int, report.splitlines()[1].split()[:3])
        return text + data, data + bss

    def symbols(self) -> dict[str, int]:
        """The size of each function and constant, and zero for each that the file only names."""
        listing = _tool("arm-none-eabi-nm", "--portability", "model.o", cwd=self._folder)
        rows = (line.split() for line in listing.splitlines())
        return {
            row[0]: int(row[3], 16) if len(row) > 3 else 0
            for row in rows
            if len(row) > 3 or row[1] == "U"
        }

    def run(self, arenas: Sequence[bytes], steps: int = 1) -> list[Run]:
        """Call the entry on each of `arenas` in turn, which have one size."""
        size, kept = len(arenas[0]), self._stream.state_bytes if self._stream else 0
        guarded = -(-size // 64) * 64 + 2 * len(_GUARD)
        macros = {"MODEL_RUN": self._entry, "STEPS": steps, "RUNS": len(arenas)}
        macros |= {"ARENA_BYTES": guarded, "GUARD_BYTES": len(_GUARD), "STATE_BYTES": kept}
        macros |= {"COUNTERS": self._core.counters, "MEGAHERTZ": self._core.megahertz}
        macros |= {"MODEL_RESET": self._stream.reset} if self._stream else {}
        defines = (f"-D{name}={value}" for name, value in macros.items())
        self._link("firmware.elf", "-O2", *defines, str(_HERE / "harness.c"))
        after = (2 * _GUARD)[: guarded - size - len(_GUARD)]
        first = (_GUARD * (kept // len(_GUARD) + 1))[:kept] + _GUARD  # a state that is not reset
        images = (_GUARD + arena + after for arena in arenas)
        (self._folder / "before.bin").write_bytes(first + b"".join(images))
        self._emulate()
        runs, results = [], (self._folder / "after.bin").read_bytes()
        for row in np.frombuffer(results, np.uint8).reshape(len(arenas), -1):
            image, counts = row.tobytes(), row[-8 * (2 + steps) :].view("<u8").tolist()
            guards = image[: len(_GUARD)], image[len(_GUARD) + size : guarded]
            if (*guards, image[guarded + kept :][: len(_GUARD)]) != (_GUARD, after, _GUARD):
                raise ToolError("the generated code wrote outside its arena: this is a bug in qir")
            runs.append(Run(image[len(_GUARD) :][:size], counts[0], counts[1], counts[2:]))
        return runs

    def _emulate(self) -> None:
        # At 2**7 ns an instruction outlasts a tick of the board's timer, so the count is exact.
        options = (
            f"-M {self._core.board} -display none -serial none -monitor none -nic none "
            "-semihosting-config enable=on,target=native -icount shift=7,align=off,sleep=off"
        )
        _tool("qemu-system-arm", *options.split(), "-kernel", "firmware.elf", cwd=self._folder)

    def _link(self, result: str, *arguments: str) -> None:
        regions = ("vectors", "code", "ram", "constants")
        origins = (f"-Wl,--defsym={name}_origin={getattr(self._core, name)}" for name in regions)
        layout = ("-nostartfiles", "-Wl,--gc-sections", *origins, "-T", str(_HERE / "board.ld"))
        _tool(GCC, *self._machine, *arguments, "model.o", *layout, "-o", result, cwd=self._folder)


def _tool(*command: str, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise ToolError(f"{command[0]} did not finish in {_SECONDS} s") from None
    if done.returncode:
        if "overflowed" in done.stderr:
            raise ToolError(
                "the model is too large for the emulated board, which has 4 MB for code, "
                "16 MB for constants and 4 MB of RAM"
            )
        raise ToolError(f"{command[0]} failed: {done.stderr.strip()[:2000]}")
    return done.stdout.strip()
