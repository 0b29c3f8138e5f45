"""Small models that fixed rules got wrong, with default options. See ../shared/cases."""

import numpy as np
import pytest

import qir

CASES = [
    *("sensor_table", "tabular_batch_norm", "tabular_mixed", "imu_batch_norm", "unlike_outputs"),
    *("log", "log_of_power", "spectrum_magnitude", "raw_audio", "l2_normalise", "gem_pooling"),
    *("large_exp", "large_reciprocal", "input_difference", "masked_softmax"),
]
NORMALIZED = {
    "sensor_table": {
        "mean": [101304.578, 17.4528, 0.50112, 3255.78, 3.300414, 0.00102392, 0.50533, 24803.75],
        "std": [596.483, 15.9326, 0.231419, 1579.22, 0.0199357, 0.000541286, 0.499972, 14243.44],
    },
    "imu_int16": {
        "mean": [196.85, -394.72, 16389.74, -14.815, 8.017, 120.026],
        "std": [5393.9, 2697.9, 1800.1, 180.31, 30.495, 9.143],
    },
}


@pytest.fixture
def outputs(zoo):
    """For a case: the program's outputs, the float model's, and the labels."""

    def run(name, spoil=None):
        stem = zoo.parent / "cases" / name
        calib, test = (dict(np.load(f"{stem}_{part}.npz")) for part in ("calib", "test"))
        if spoil:
            spoil(calib["x"])
        source = qir.load(f"{stem}.onnx", **NORMALIZED.get(name, {}))
        labels, inputs = test.pop("y", None), list(test.values())
        program = qir.compile(source, calib=calib)
        return qir.build(program)(*inputs), qir.build(source)(*inputs), labels

    return run


@pytest.mark.parametrize("name", CASES)
def test_every_column_reaches_25_decibels(outputs, name):
    got, wanted, _ = outputs(name)
    axis = 0 if wanted.ndim == 2 and name != "masked_softmax" else None
    signal = np.square(wanted - wanted.mean(0), dtype=float).sum(axis)
    assert np.all(np.square(got - wanted, dtype=float).sum(axis) <= signal / 10**2.5)


def glitch(x):
    x[0, 5, 0] = 32767


@pytest.mark.parametrize(("name", "spoil"), [("raw_audio", None), ("imu_int16", glitch)])
def test_classifiers_of_raw_readings_stay_within_two_points(outputs, name, spoil):
    got, wanted, labels = outputs(name, spoil)
    assert np.mean(got.argmax(1) == labels) >= np.mean(wanted.argmax(1) == labels) - 0.02


def test_anomalies_that_calibration_never_saw_keep_their_scores(outputs):
    got, wanted, _ = outputs("anomaly_score")
    normal, mild, strong = got.reshape(3, -1).mean(1)
    assert normal < mild < strong and strong >= wanted[200:].mean() / 2
    signal = np.square(wanted[:100] - wanted[:100].mean()).sum()
    assert np.square(got - wanted)[:100].sum() <= signal / 10**2.5
