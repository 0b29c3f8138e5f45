"""An Arm64 Python with the peers' wheels, unpacked under build/benchmarks. It needs Debian 12."""

import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cache import CACHE, CHECKOUT
from qir_backends.c.neon.emulator import COMPILER, count_instructions, run_tool

SYSTEM = CACHE / "arm64"
_DEBIAN = (
    "libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 "
    "python3.11-minimal libpython3.11-minimal libpython3.11-stdlib"
)
# Those with compiled parts. The emulated Python finds all others in this one's folder.
_WHEELS = "numpy onnx ml_dtypes protobuf onnxruntime ai-edge-litert regex safetensors"
# Each core's part number and features, as /proc/cpuinfo gives them; the peers choose by that.
CORES = {
    "cortex-a76": ("0xd0b", "atomics fphp asimdhp asimdrdm asimddp"),
    "cortex-a72": ("0xd08", ""),
}


def set_up() -> None:
    if (done := SYSTEM / "ready").exists():
        return
    processors = SYSTEM / "root/sys/devices/system/cpu"
    for folder in ("lists/partial", "archives/partial", "debs", "root/proc", processors):
        (SYSTEM / folder).mkdir(parents=True, exist_ok=True)
    (SYSTEM / "status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::State::Lists": SYSTEM / "lists",
        "Dir::State::status": SYSTEM / "status",
        "Dir::Cache": SYSTEM,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    run_tool([*apt, "update"], SYSTEM)
    run_tool([*apt, "download", *_DEBIAN.split()], SYSTEM / "debs")
    for package in (SYSTEM / "debs").iterdir():
        run_tool(["dpkg-deb", "-x", str(package), "root"], SYSTEM)
    pip = "-m pip install -q --no-deps --only-binary :all: --python-version 3.11 --target site"
    platforms = [f"--platform=manylinux{x}_aarch64" for x in ("2014", "_2_27", "_2_28")]
    run_tool([sys.executable, *pip.split(), *platforms, *_WHEELS.split()], SYSTEM)
    for name in ("possible", "present", "online", "kernel_max"):
        (processors / name).write_text("0\n")
    done.touch()


def count(core: str, jobs: list[str]) -> tuple[str, list[int]]:
    """What `guest` printed, and the instructions of each of its jobs."""
    part, features = CORES[core]
    (SYSTEM / "root/proc/cpuinfo").write_text(
        f"processor\t: 0\nFeatures\t: fp asimd crc32 cpuid {features}\nCPU implementer\t: 0x41\n"
        f"CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {part}\nCPU revision\t: 1\n\n"
    )
    sources = (CHECKOUT / name for name in ("", "passes", "frontends", "backends"))
    path = [SYSTEM / "site", *sources, sysconfig.get_path("purelib")]
    environment = {
        "PYTHONPATH": ":".join(map(str, path)),
        "QEMU_LD_PREFIX": str(SYSTEM / "root"),
        "OPENBLAS_NUM_THREADS": "1",
        "CC": COMPILER,
    }
    command = [str(SYSTEM / "root/usr/bin/python3.11"), "-m", "benchmarks.arm64.guest", *jobs]
    with TemporaryDirectory() as folder:
        printed, counts = count_instructions(core, command, Path(folder), environment)
    return printed, counts[1::2]
