"""The default pipeline on published models that do not classify:
`python -m benchmarks.other_tasks [yolox_nano] [basic_pitch]`."""

import argparse
import csv
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import qir
from benchmarks.cache import Array
from benchmarks.coco import SIDE, canvases
from benchmarks.models import ZOO
from benchmarks.tables import print_header, print_row

STRIDES = (8, 16, 32)
LEAST_SCORE, MOST_OVERLAP, MOST_BOXES = 0.01, 0.65, 100  # as YOLOX is scored on COCO


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union, of boxes that are left, top, right and bottom."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return np.asarray(shared / (areas - shared))


def detections(rows: Array) -> list[tuple[float, int, Array]]:
    """The score, class and box of what one picture's rows find, after suppression."""
    grids = [np.indices((SIDE // s, SIDE // s))[::-1].reshape(2, -1).T for s in STRIDES]
    strides = np.repeat(STRIDES, [len(grid) for grid in grids])[:, None]
    centres, sizes = (rows[:, :2] + np.vstack(grids)) * strides, np.exp(rows[:, 2:4]) * strides
    boxes, scores = (
        np.hstack([centres - sizes / 2, centres + sizes / 2]),
        rows[:, 4:5] * rows[:, 5:],
    )
    best, classes, found = scores.max(1), scores.argmax(1), []
    left = np.argsort(-best, kind="stable")[: np.count_nonzero(best > LEAST_SCORE)]
    while len(left) and len(found) < MOST_BOXES:
        i, left = left[0], left[1:]
        found.append((best[i], classes[i], boxes[i]))
        left = left[
            (classes[left] != classes[i]) | (overlaps(boxes[i], boxes[left]) < MOST_OVERLAP)
        ]
    return found


def average_precision(outputs: Array, pictures: list[Path]) -> float:
    """COCO's: the mean over classes and over overlaps from 0.5 to 0.95, at 101 recalls."""
    truth: dict[int, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    with (ZOO / "data/coco/test.csv").open() as file:
        for picture, kind, *box in list(csv.reader(file))[1:]:
            truth[int(kind)][picture].append(list(map(float, box)))
    found = [
        (*each, path.name)
        for rows, path in zip(outputs, pictures, strict=True)
        for each in detections(rows)
    ]
    found.sort(key=lambda each: -each[0])
    precisions = []
    for kind, boxes in truth.items():
        own = [
            (name, overlaps(box, np.reshape(boxes.get(name, []), (-1, 4))))
            for _, said, box, name in found
            if said == kind
        ]
        for least in np.linspace(0.5, 0.95, 10):
            free, hits = {name: np.ones(len(each)) for name, each in boxes.items()}, []
            for name, overlap in own:
                overlap = overlap * free.get(name, 1)
                hits.append(overlap.max(initial=0) >= least)
                if hits[-1]:
                    free[name][overlap.argmax()] = 0
            right = np.cumsum(hits)
            recall, precision = (
                right / sum(map(len, boxes.values())),
                right / (1 + np.arange(len(hits))),
            )
            precisions += [precision[recall >= r].max(initial=0) for r in np.linspace(0, 1, 101)]
    return 100 * float(np.mean(precisions))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.other_tasks", description=__doc__)
    parser.add_argument("models", nargs="*", default=["yolox_nano", "basic_pitch"])
    parser.add_argument("--goal", type=float)
    arguments = parser.parse_args()
    print_header("Model", "First guess, dB", "Each output, dB", "Score", "Repairs cost", "CPU s")
    for name in arguments.models:
        if name == "yolox_nano":
            folders = [sorted((ZOO / "data/coco" / part).iterdir()) for part in ("calib", "test")]
            calib, test = (np.moveaxis(canvases(x), -1, 1).copy() for x in folders)
        else:
            calib, test = (
                np.load(ZOO / f"data/{name}_{part}.npz")["x"] for part in ("calib", "test")
            )
        source, started = qir.load(ZOO / "models" / f"{name}.onnx"), time.process_time()
        program = qir.compile(source, calib=calib, goal=arguments.goal)
        seconds, score = time.process_time() - started, "-"
        if name == "yolox_nano":
            ours, theirs = (
                average_precision(qir.build(graph, backend)(test), folders[1])
                for graph, backend in ((program, "native"), (source, "onnxruntime"))
            )
            score = f"AP {ours:.2f}, float {theirs:.2f}"
        figures = (f"{x.worst_sqnr:.1f}" for x in qir.evaluate(program, test, source).outputs)
        found = program.accuracy
        cells = f"{found.first_guess:.1f}", ", ".join(figures), score, str(found.cost)
        print_row(name, *cells, f"{seconds:.0f}")


if __name__ == "__main__":
    main()
