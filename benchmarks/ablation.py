"""What each technique adds, as SQNR of the integer program: `python -m benchmarks.ablation`."""

import argparse
import statistics
from typing import get_args

import qir
from benchmarks.metrics import sqnr
from benchmarks.models import MODELS, Model
from benchmarks.peers.quantizers import float_outputs
from benchmarks.tables import print_header, print_row
from qir_passes.quantization.refinement.contribution import Source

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
# Contributions weigh channels against each other, so they matter most where channels share steps.
_SHARED = f"calibrate({{}},{_MINMAX},weight_steps=tensor)"
SOURCES = {
    f"`{source}`": f"{_SHARED},stepsearch(contribution={source})" for source in get_args(Source)
}


def integer_sqnr(model: Model, pipeline: str) -> float:
    """On the first test samples. ONNX Runtime gives the same integers, with no C to build."""
    program = qir.compile(qir.load(model.path), f"{pipeline},lower,prune", calib=model.calib.x)
    outputs = qir.build(program, "onnxruntime")(model.test.x[:TEST_SAMPLES])
    return sqnr(float_outputs(model)[:TEST_SAMPLES], outputs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS_SHOWN, help=", ".join(MODELS))
    parser.add_argument("--sources", action="store_true", help="compare contribution sources")
    arguments = parser.parse_args()
    models = [MODELS[name] for name in arguments.models]
    print(f"Mean SQNR in dB over {', '.join(arguments.models)}.\n")
    print_header("Contribution" if arguments.sources else "Technique", *WIDTHS)
    for title, pipeline in (SOURCES if arguments.sources else TECHNIQUES).items():
        cells = []
        for widths in WIDTHS.values():
            noise = [integer_sqnr(model, pipeline.format(widths)) for model in models]
            cells.append(f"{statistics.mean(noise):.1f}")
        print_row(title, *cells)


if __name__ == "__main__":
    main()
