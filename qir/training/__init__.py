"""A graph as a `torch.nn.Module`. Importing this needs the extra `qir[torch]`."""

from qir.training.module import FEW_BITS, Trainable
from qir.training.quantizers import Activations, Reals, Weights
