"""What each technique adds, as SQNR of the integer program: `python -m benchmarks.ablation`."""

import argparse
import statistics
from typing import get_args

import qir
from benchmarks.metrics import sqnr
from benchmarks.models import MODELS, Model
from benchmarks.tables import print_header, print_row
from qir_passes.quantization.scheme import Source

MODELS_SHOWN = ("resnet8", "kws", "vww")
TEST_SAMPLES = 800
WIDTHS = {"W8A8": "weights=8", "W4A8": "weights=4", "W4A4": "weights=4,activations=4"}

_BARE = "balance=false,correct_bias=false"
_PLAIN = f"{_BARE},activation_steps=tensor"
_NARROW = "fuse=false,vectors=8,outputs=8"
_MINMAX = f"{_PLAIN},calibrator=minmax"
# Each row is a pipeline, in which {} stands for the widths.
TECHNIQUES = {
    "Min-max, a step per tensor, nothing fused or wide": f"calibrate({{}},{_MINMAX},{_NARROW})",
    "**Plain**: with fused adds, wide vectors and outputs": f"calibrate({{}},{_MINMAX})",
    **{
        f"Plain, `calibrator={name}`": f"calibrate({{}},{_PLAIN},calibrator={name})"
        for name in ("holdout", "percentile", "mse", "weighted", "kl")
    },
    "Plain, after `equalize`": f"equalize,calibrate({{}},{_MINMAX})",
    "Plain, `stepsearch`": f"calibrate({{}},{_MINMAX}),stepsearch",
    "Steps per channel, min-max": f"calibrate({{}},{_BARE},calibrator=minmax)",
    "+ the default calibrator": f"calibrate({{}},{_BARE})",
    "+ `balance`": "calibrate({},correct_bias=false)",
    "+ `correct_bias`: **`calibrate`**": "calibrate({})",
    "`calibrate,biascorrect`": "calibrate({}),biascorrect",
    "`calibrate,stepsearch`": "calibrate({}),stepsearch",
    "`calibrate,errorfeedback(alone=true)`": "calibrate({}),errorfeedback(alone=true)",
    "`calibrate,errorfeedback(candidates=1)`": "calibrate({}),errorfeedback(candidates=1)",
    "`calibrate,errorfeedback(keep_variance=false)`": (
        "calibrate({}),errorfeedback(keep_variance=false)"
    ),
    "**`calibrate,errorfeedback`**": "calibrate({}),errorfeedback",
    "`calibrate,stepsearch,errorfeedback`": "calibrate({}),stepsearch,errorfeedback",
}
# Where a contribution can weigh the error. In `stepsearch` it matters only for shared steps.
OBJECTIVES = {
    "Ranges, W4A4": f"calibrate({WIDTHS['W4A4']},contribution={{}}),errorfeedback",
    "Feedback, W4A8": f"calibrate({WIDTHS['W4A8']}),errorfeedback(contribution={{}})",
    "Feedback, W4A4": f"calibrate({WIDTHS['W4A4']}),errorfeedback(contribution={{}})",
    "`stepsearch`, W4A4": f"calibrate({WIDTHS['W4A4']},{_MINMAX},weight_steps=tensor),"
    "stepsearch(contribution={})",
}


def integer_sqnr(model: Model, pipeline: str, logits: bool) -> float:
    """On the first test samples. ONNX Runtime gives the same integers, with no C to build."""
    source, x = qir.load(model.path), model.test.x[:TEST_SAMPLES]
    (y,) = source.outputs.values()
    source = source.cut([y.inputs[0].name]) if logits and y.op.name == "softmax" else source
    program = qir.compile(source, f"{pipeline},lower,prune", calib=model.calib.x, goal=0)
    return sqnr(*(qir.build(graph, "onnxruntime")(x) for graph in (source, program)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS_SHOWN, help=", ".join(MODELS))
    parser.add_argument("--sources", action="store_true", help="compare contribution sources")
    arguments = parser.parse_args()
    models = [MODELS[name] for name in arguments.models]
    print(f"Mean SQNR in dB over {', '.join(arguments.models)}.\n")
    if arguments.sources:
        print_header("Contribution", *OBJECTIVES)
        rows = {f"`{x}`": [p.format(x) for p in OBJECTIVES.values()] for x in get_args(Source)}
    else:
        print_header("Technique", *WIDTHS)
        rows = {title: list(map(p.format, WIDTHS.values())) for title, p in TECHNIQUES.items()}
    for title, pipelines in rows.items():
        noise = ([integer_sqnr(x, p, arguments.sources) for x in models] for p in pipelines)
        print_row(title, *(f"{statistics.mean(each):.1f}" for each in noise))


if __name__ == "__main__":
    main()
