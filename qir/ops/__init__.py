"""The built-in ops. Each is defined once: attributes, letter, type rule, meaning and range."""

from qir.ir import Op
from qir.ir.sources import STATE_BITS, Constant, Input, State
from qir.ops.arithmetic import Add, Binary, Div, Maximum, Minimum, Mul, Sub, channel_affine
from qir.ops.attention import Attention, IntAttention, MaskedSoftmax, MultiHead
from qir.ops.composite import BatchNorm, Resample, Softmax
from qir.ops.indexing import ArgTopK, Embedding, Ranking, TopK
from qir.ops.integer import IntThreshold, Rescale, SpacedThreshold, Table
from qir.ops.linear import Conv, Dense, Linear
from qir.ops.matmul import MatMul
from qir.ops.movement import Concat, Move, Pad, Reshape, Slice, Take, Transpose, reshaped
from qir.ops.newton_softmax import NewtonSoftmax
from qir.ops.norms import IntNormalize, Normalize
from qir.ops.octaves import MAX_SHIFT, BitLength, Shift
from qir.ops.pointwise import (
    Abs,
    Ceil,
    Clip,
    Cos,
    Elu,
    Erf,
    Exp,
    Floor,
    Gelu,
    HardSwish,
    LeakyRelu,
    Log,
    Pointwise,
    Power,
    Relu,
    Round,
    Sigmoid,
    Silu,
    Sin,
    Softplus,
    Tanh,
    squared,
)
from qir.ops.pooling import AvgPool, Max, MaxPool, Mean, Pool, Reduce, Sum, SumPool
from qir.ops.quantizers import Quantize, Staircase, Threshold
from qir.ops.scan import IntScan, Scan
from qir.ops.spectra import IntStft, Stft, fft_radices, fourier_basis

BUILT_IN: tuple[type[Op], ...] = tuple(
    op for op in globals().values() if isinstance(op, type) and "name" in vars(op)
)
