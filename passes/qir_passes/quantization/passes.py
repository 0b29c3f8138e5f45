"""The passes of this package."""

from qir.plugins.components import Pass
from qir_passes.quantization.batch_norm import FoldBatchNorm
from qir_passes.quantization.quantize import Calibrate, QuantizeModel
from qir_passes.quantization.refinement.feedback import BiasCorrect, ErrorFeedback

QUANTIZATION: tuple[type[Pass], ...] = (
    FoldBatchNorm,
    Calibrate,
    QuantizeModel,
    ErrorFeedback,
    BiasCorrect,
)
