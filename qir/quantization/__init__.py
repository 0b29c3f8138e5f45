"""What a calibrator or a refinement builds on. See docs/quantization.md."""

from qir.quantization.calibrator import Calibrator, Observed
from qir.quantization.marks import (
    corrected,
    float_network,
    has_placed_weights,
    is_placed,
    original,
    set_weights,
)
from qir.quantization.refinement import Refinement, calibration_of, replay
from qir.quantization.sampling import some_samples, spread
