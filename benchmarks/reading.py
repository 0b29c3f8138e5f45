"""Reading a large CSV and a large WAV file, beside the libraries' own readers.

The argument is the files' size in megabytes, 1000 by default.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import soundfile

import qir
from benchmarks.tables import print_header, print_row
from qir.data import open_data

WINDOW, COLUMNS = 1000, 6


def write_files(folder, size):
    random = np.random.default_rng(0)
    rows = (",".join(f"{x:.4f}" for x in row) for row in random.normal(0, 3, (20_000, COLUMNS)))
    block = "\n".join(rows) + "\n"
    with (folder / "log.csv").open("w") as file:
        file.write("ax,ay,az,gx,gy,gz\n")
        file.writelines([block] * (size // len(block)))
    sound = random.integers(-9000, 9000, 500_000, np.int16)
    with soundfile.SoundFile(folder / "sound.wav", "w", 16000, 1, "PCM_16") as file:
        for _ in range(size // sound.nbytes):
            file.write(sound)


def model(path):
    shape = [WINDOW, COLUMNS] if path.suffix == ".csv" else [16 * WINDOW, 1]
    weights = [[1 / shape[1]] * shape[1]]
    layers = f"d = dense(x, {weights})  r = relu(d)  y = max(r, axes=[0])  output y"
    return qir.parse(f"qir 1  x = input() : f32{shape}  {layers}")


def in_library(path):
    if path.suffix == ".csv":
        np.loadtxt(path, np.float32, delimiter=",", skiprows=1)
    else:
        soundfile.read(path, dtype="float32")


def every_window(path):
    for _ in open_data(path, model(path)).batches(64):
        pass


def calibrate(path):
    qir.compile(model(path), "int8-fast", path, goal=0)


def measured(job, path):
    qir.compile(model(path), "")  # so that no job is charged for importing qir
    start = time.process_time()
    job(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{time.process_time() - start:.1f} s, {peak:,.0f} MB"


def main():
    print_header("File", "The library, whole", "qir, every window", "`int8-fast`")
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), int(sys.argv[1] if sys.argv[1:] else 1000) * 10**6)
        # A process for each, so that each has its own peak of memory.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            for path in sorted(Path(folder).iterdir()):
                jobs = (in_library, every_window, calibrate)
                print_row(path.suffix, *(pool.submit(measured, x, path).result() for x in jobs))


if __name__ == "__main__":
    main()
