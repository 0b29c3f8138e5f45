"""Compile a small binary network, and compare it with its source: accuracy, size and speed."""

import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from data import digits
from rich.console import Console
from rich.table import Table

import qir

SOURCE = Path(__file__).with_name("model.onnx")
OUTPUT = Path("build", "binary_net.c")


def microseconds(call):
    return min(timeit.repeat(call, number=100, repeat=10)) / 100 * 1e6


def main():
    images, labels = digits()
    pixels = images.transpose(0, 3, 1, 2).astype(np.float32)

    # Before: the ONNX file, in onnxruntime.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(SOURCE, options)
    first = {"image": pixels[:1] / 255}
    before = session.run(None, {"image": pixels / 255})[0]

    # After: an integer program that takes raw pixels, as C built for this machine.
    source = qir.load(SOURCE, scale=1 / 255, input_range=(0, 255))
    program = qir.compile(source, "fold,fixpoint")
    native = qir.build(program, backend="native")
    after, one = native(pixels), pixels[:1]

    OUTPUT.parent.mkdir(exist_ok=True)
    qir.save(program, OUTPUT)

    table = Table("", "float, in onnxruntime", "integer, in C", title="A binary network for digits")
    shown = qir.show(source), qir.show(program)
    table.add_row("layers", *(summary["letters"] for summary in shown))
    table.add_row("top-1", *(f"{np.mean(y.argmax(1) == labels):.2%}" for y in (before, after)))
    table.add_row(
        "size", f"{SOURCE.stat().st_size:,} B of file", f"{shown[1]['flash_bytes']:,} B of flash"
    )
    times = microseconds(lambda: session.run(None, first)), microseconds(lambda: native(one))
    table.add_row("one image", *(f"{time:.1f} us" for time in times))
    Console().print(table)

    reference = qir.build(program, backend="numpy")(pixels)
    np.testing.assert_array_equal(after, reference)
    print(f"C and the NumPy reference give the same integers on all {len(labels)} images.")
    print(f"The portable C is in {OUTPUT} and {OUTPUT.with_suffix('.h')}.")


if __name__ == "__main__":
    main()
