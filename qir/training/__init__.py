"""A graph as a `torch.nn.Module`. Importing this needs the extra `qir[torch]`."""

from qir.training.module import Trainable
