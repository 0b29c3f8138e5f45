"""The accuracy of each preset's integer program, beside the peers', on data that calibration never
saw: `python -m benchmarks.accuracy [--presets A,B] [MODEL...]`."""

import argparse
import statistics

import qir
from benchmarks.cache import Array
from benchmarks.metrics import sqnr, top1
from benchmarks.models import MODELS, NINE, Model
from benchmarks.peers.quantizers import W8A8, float_outputs, peer_outputs
from benchmarks.tables import print_header, print_row


def integer_outputs(model: Model, pipeline: str) -> Array:
    """What the generated C gives on the test data, fed the same reals as the peers."""
    program = qir.compile(qir.load(model.path), pipeline, calib=model.calib.x)
    outputs: Array = qir.build(program, "native")(model.test.x)
    return outputs


def score(model: Model, outputs: Array) -> str:
    accuracy = top1(outputs, model.test.y)
    noise = f"{sqnr(float_outputs(model), outputs):.1f}"
    return noise if accuracy is None else f"{noise}, {accuracy:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("models", nargs="*", default=NINE, help=", ".join(MODELS))
    parser.add_argument("--presets", default="int8,int8-fast,int8-portable,w4a8,w4a4")
    arguments = parser.parse_args()
    leads: dict[str, list[float]] = {preset: [] for preset in arguments.presets.split(",")}

    print("SQNR in dB, and top-1. Each peer shows its best setting at 8 bits.\n")
    print_header("Model", "Float", "ONNX Runtime", "NNCF", "ONNX Runtime W4A8", *leads)
    for model in (MODELS[name] for name in arguments.models):
        reference = float_outputs(model)
        noise = {peer: sqnr(reference, peer_outputs(model, peer)) for peer in W8A8}
        peers = [
            max((p for p in W8A8 if p.startswith(tool)), key=noise.__getitem__)
            for tool in ("ort", "nncf")
        ]
        cells = [score(model, peer_outputs(model, peer)) for peer in (*peers, "ort-w4a8")]
        for preset, lead in leads.items():
            outputs = integer_outputs(model, preset)
            lead.append(sqnr(reference, outputs) - max(noise.values()))
            cells.append(score(model, outputs))
        accuracy = top1(reference, model.test.y)
        print_row(model.name, "-" if accuracy is None else f"{accuracy:.2f}", *cells)
    print()
    for preset, lead in leads.items():
        median = statistics.median(lead)
        print(f"{preset} over the best 8-bit peer: median {median:+.1f} dB, least {min(lead):+.1f}")


if __name__ == "__main__":
    main()
