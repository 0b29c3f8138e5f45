"""The wheel holds everything that the main job needs, and that job needs no torch."""

import subprocess
import sys
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]

# With -S no .pth file is read, so the editable install is out of sight and the wheel is used.
JOB = """
import sys
sys.path[:0] = sys.argv[1:3]
sys.modules["torch"] = None

import numpy as np
import qir
from qir.cli import main

assert qir.__file__.startswith(sys.argv[1])
assert not main(["compile", sys.argv[3], "-p", "", "-o", "float.qir"])
assert not main(["compile", "float.qir", "-p", "fold,fixpoint", "-o", "int.qir", "-o", "int.c"])
assert not main(["passes", "int8"])
program, x = qir.load("int.qir"), np.random.default_rng(0).random((4, 1, 28, 28))
assert (qir.build(program, "native")(x) == qir.build(program, "numpy")(x)).all()
"""


def test_the_wheel_runs_the_main_job_without_torch(tmp_path):
    site = tmp_path / "site"
    install = [
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
    ]
    subprocess.run([sys.executable, "-m", *install, site, CHECKOUT], check=True)
    model = CHECKOUT / "examples/binary_net/model.onnx"
    command = [sys.executable, "-S", "-c", JOB, site, sysconfig.get_path("purelib"), model]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "int_run" in (tmp_path / "int.h").read_text()
