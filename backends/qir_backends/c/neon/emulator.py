"""Running Arm64 Linux programs under QEMU, and counting their instructions."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from qir.errors import ToolError

COMPILER = "aarch64-linux-gnu-gcc"
EMULATOR = "qemu-aarch64"
_INSTALL = "sudo apt-get install gcc gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user"


def missing_tools() -> str | None:
    """What to install before anything here can work, if anything."""
    missing = " and ".join(tool for tool in ("cc", COMPILER, EMULATOR) if not shutil.which(tool))
    return (missing and f"emulating Arm64 needs {missing}; on Debian or Ubuntu: {_INSTALL}") or None


def run_tool(
    command: Sequence[str], folder: Path, environment: Mapping[str, str] | None = None
) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise ToolError(f"{command[0]} failed: {done.stderr.strip()[-2000:] or done.returncode}")
    return done.stdout


def count_instructions(
    cpu: str, command: Sequence[str], folder: Path, environment: Mapping[str, str] | None = None
) -> tuple[str, list[int]]:
    """Run `command` in `folder`. Returns what it printed and, for each of its calls of `getppid`,
    the number of instructions since the one before."""
    release = re.search(r"version (\d+)", run_tool([EMULATOR, "--version"], folder))
    interface = 1 if release and int(release[1]) < 9 else 2  # the oldest that QEMU accepts
    build = ["cc", "-O2", "-shared", "-fPIC", f"-DINTERFACE_VERSION={interface}"]
    run_tool([*build, str(Path(__file__).with_name("counter.c")), "-o", "counter.so"], folder)
    counts = folder / "counts.txt"
    emulation = [EMULATOR, "-cpu", cpu, "-plugin", "./counter.so", *command]
    printed = run_tool(emulation, folder, {**(environment or {}), "QIR_COUNTS": str(counts)})
    return printed, [int(line) for line in counts.read_text().split()]
