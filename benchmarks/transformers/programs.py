"""qir's program for each task, with default options."""

import resource
import time
from pathlib import Path

import qir
from benchmarks.cache import CACHE
from benchmarks.transformers.tasks import TASKS, Task


def program_path(task: Task, target: str, recompute: bool = False) -> Path:
    path = CACHE / "programs" / f"{task.name}-int8-{target}.qir"
    if recompute or not path.exists():
        source = qir.load(task.path, dims=task.dims)
        path.parent.mkdir(parents=True, exist_ok=True)
        qir.save(qir.compile(source, calib=task.calib, target=target), path)
    return path


def cost_of_compiling(name: str, target: str) -> tuple[float, float]:
    task, start = TASKS[name](), time.process_time()
    program_path(task, target, recompute=True)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
