"""The example that goes from a WAV file to a keyword on the emulated Cortex-M4."""

import subprocess
import sys
from pathlib import Path

import pytest

from examples.keyword.voices import WORDS
from qir_backends.c.cortex_m.emulator import missing_tools

DEMO = Path(__file__).resolve().parents[2] / "examples/keyword/demo.py"


@pytest.mark.skipif(bool(missing_tools()), reason=missing_tools() or "")
def test_the_firmware_names_each_word_and_needs_no_float(tmp_path):
    def output(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    heard = [line.split(": ")[1] for line in output(sys.executable, DEMO).splitlines()]
    assert heard == list(WORDS)
    # With no floating-point unit, any float would be a call into the compiler's library.
    output(
        "arm-none-eabi-gcc",
        "-O2",
        "-mcpu=cortex-m4",
        "-mfloat-abi=soft",
        "-c",
        "build/keyword/keyword.c",
    )
    assert set(output("arm-none-eabi-nm", "-uj", "keyword.o").split()) <= {"memcpy", "memset"}
