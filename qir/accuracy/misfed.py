"""Signs that the samples are not what a model expects, as when its preprocessing is forgotten."""

import numpy as np

from qir.accuracy.measurer import Measurer
from qir.accuracy.quantities import FEWEST_SAMPLES
from qir.accuracy.running import inputs_for
from qir.ir import Array, Evaluator, Node, Stage, Trait, ancestry, input_values
from qir.preprocessing import Preprocessing

_FLAT = 1e-3  # of its power: a tensor that varies less than this barely varies
_BYTES = 100, 255  # inputs whose peak lies between these are taken for raw bytes
# The zoo's classifiers keep their logits within 50 of each other, and typically give the runner-up
# a probability of over 1e-4. Fed bytes for 0 to 1, they pass these by far.
_LOGIT_RANGE, _RUNNER_UP = 150, 1e-8
_LARGE_FEATURES = 5  # a deviation that trained features, which are near 1, do not have


def misfed(measurer: Measurer) -> str | None:
    """What is wrong with the reference's outputs on these samples, if anything."""
    if len(measurer.data) < FEWEST_SAMPLES:
        return None
    if _is_flat(measurer):
        return "barely varies over the calibration samples"
    if _is_saturated(measurer):
        return "is saturated on the calibration samples"
    return None


def _is_flat(measurer: Measurer) -> bool:
    """Whether the outputs barely vary, and not merely because they have an offset."""
    quantities = measurer.quantities
    if any(each.variance > _FLAT * each.power for each in quantities):
        return False
    layers = _weighted(measurer)
    if len(layers) < 2 or any(each.is_probability for each in quantities):
        return all(each.is_probability or each.is_constant for each in quantities)
    features = _some_reals(measurer, layers[-1].inputs[0])
    return bool(features.var(0).sum() <= _FLAT * np.square(features).mean(0).sum())


def _is_saturated(measurer: Measurer) -> bool:
    """Whether a classifier of raw bytes is absurdly sure of every one."""
    source, layers = measurer.reference, _weighted(measurer)
    output = next(iter(measurer.outputs))
    classifies = measurer.quantities.are_class_scores(output)  # misfed, it has no clear winners
    if not (classifies and layers) or Preprocessing.recorded(source):
        return False
    peaks = (_some_reals(measurer, x).max() for x in source.data_inputs)
    if source.stage is not Stage.FLOAT or not any(_BYTES[0] < x <= _BYTES[1] for x in peaks):
        return False
    scores = measurer.outputs[output]
    scores = scores.reshape(len(scores), -1)
    if any(each.is_probability for each in measurer.quantities):
        return bool(np.median(np.sort(scores)[:, -2]) < _RUNNER_UP)
    # A regression also has large outputs, but there they come from the last layer's own weights.
    is_far_apart = np.median(np.ptp(scores, axis=1)) > _LOGIT_RANGE
    return bool(
        is_far_apart and _some_reals(measurer, layers[-1].inputs[0]).std() > _LARGE_FEATURES
    )


def _weighted(measurer: Measurer) -> list[Node]:
    return [node for node in measurer.reference.live_nodes if node.has(Trait.WEIGHTED)]


def _some_reals(measurer: Measurer, node: Node) -> Array:
    source, batch = measurer.reference, measurer.steps.read(np.arange(FEWEST_SAMPLES)).x
    given = input_values(source.inputs, inputs_for(source, batch))
    (values,) = Evaluator(ancestry([node])).run(given, [node])
    return node.type.real(values, np.float64)
