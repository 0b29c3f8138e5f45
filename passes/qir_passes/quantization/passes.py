"""The passes of this package."""

from qir import Pass
from qir_passes.quantization.batch_norm import FoldBatchNorm
from qir_passes.quantization.distillation.distill import Distill
from qir_passes.quantization.equalization.equalize import Equalize
from qir_passes.quantization.quantize import Calibrate, QuantizeModel
from qir_passes.quantization.refinement.feedback import BiasCorrect, ErrorFeedback
from qir_passes.quantization.refinement.step_search import StepSearch

QUANTIZATION: tuple[type[Pass], ...] = (
    FoldBatchNorm,
    Equalize,
    Calibrate,
    QuantizeModel,
    StepSearch,
    ErrorFeedback,
    BiasCorrect,
    Distill,
)
