"""Compares the programs and the C that two versions of qir make of the zoo's models."""

import argparse
import hashlib
import sys
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import numpy as np

from benchmarks.cache import cached_file
from benchmarks.models import FEW_BIT, MODELS, NINE, ZOO
from tools.replay.differences import differences
from tools.replay.versions import Version

QUICK = ("kws", "resnet8", "kws_int8.tflite", "tfc_2w2a")
GROUPS = {
    "quick": QUICK,
    "small": (*QUICK, "vww", "ad01", "resnet20", "vww_int8.tflite", "hwgq_cifar", "cnv_w1a1"),
    "all": (*NINE, *FEW_BIT, *(f"{name}_int8.tflite" for name in NINE[:4])),
}
TARGETS = ("portable", "avx2", "avx512", "cortex-m4")


def compile_job(name: str, pipeline: str | None, samples: int) -> dict[str, Any]:
    """A benchmark model by its name, or a quantized model's file, here or in the zoo."""
    if name not in MODELS:
        path = Path(name) if Path(name).exists() else ZOO / "models" / name
        return {"model": path.resolve(), "preprocessing": {}, "calib": None, "pipeline": None}
    model, calib = MODELS[name], None
    if name not in FEW_BIT:
        calib = cached_file(
            f"data/{name}_{samples}.npy", lambda out: np.save(out, model.calib.raw[:samples])
        )
    job = {"model": model.path, "preprocessing": model.preprocessing, "calib": calib}
    return job | {"pipeline": pipeline if calib else None}


def replay(version: Version, source: Version, arguments: argparse.Namespace) -> dict[str, Path]:
    """Folders of results by title: programs that `source` compiles, and `version`'s C for them."""
    results, compiles, exports = {}, [], []
    for name in (name for word in arguments.models for name in GROUPS.get(word, [word])):
        job = compile_job(name, arguments.pipeline, arguments.samples)
        recipe = job["model"].read_bytes() + f"{job['pipeline']} {arguments.samples}".encode()
        case = f"{Path(name).name}-{hashlib.sha256(recipe).hexdigest()[:8]}"
        program = results[f"{name}: program"] = source.folder / case / "program"
        compiles.append(job | {"result": program})
        for target in arguments.targets:
            code = version.folder / case / f"{target}-of-{source.folder.name}"
            exports.append({"program": program / "model.qir", "target": target, "result": code})
            results[f"{name}: {target}"] = code
    if source is version:
        version.run(compiles + exports)
    else:
        source.run(compiles)
        version.run(exports)
    return results


def report(old: dict[str, Path], new: dict[str, Path], most_lines: int) -> int:
    """Print what differs or failed, and return how many results did."""
    faults = 0
    for title in old:
        error = new[title] / "error.txt"
        if lines := list(differences(old[title], new[title])):
            print(f"{title} differs in {len(lines)} lines: diff -r {old[title]} {new[title]}")
            print("".join(f"    {line[:160]}\n" for line in lines[:most_lines]), end="")
        elif error.exists():
            print(f"{title} fails in both: {error.read_text()}", end="")
        faults += bool(lines) or error.exists()
    print(f"{len(old) - faults} of {len(old)} results are the same.")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.replay", description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another commit; by default, the working tree")
    add = parser.add_argument
    add("-m", "--models", nargs="+", default=["quick"], help=f"names, files or {list(GROUPS)}")
    add("-t", "--targets", nargs="*", default=TARGETS, help="with none, only programs")
    add("-p", "--pipeline", help="for the float models")
    add("--samples", type=int, default=16, help="to calibrate on")
    add("--old-programs", action="store_true", help="both versions write C for OLD's programs")
    add("--lines", type=int, default=8, help="shown of each difference")
    arguments = parser.parse_args()
    try:
        old, new = Version.of(arguments.old), Version.of(arguments.new)
        before = replay(old, old, arguments)
        after = replay(new, old if arguments.old_programs else new, arguments)
    except (OSError, CalledProcessError) as error:
        parser.error(str(error))
    sys.exit(1 if report(before, after, arguments.lines) else 0)


if __name__ == "__main__":
    main()
