"""The lowering that every frontend shares. A frontend calls `lower` with a body that turns each
source layer into calls of the functions here, on values that keep the source's shapes and axes.

| Module | Its job |
|---|---|
| `values`, `layout` | constants, and tensors as views of nodes |
| `core` | the graph, names, batch, and the transposes that cannot be avoided |
| `elementwise`, `movement`, `indexing`, `reductions` | float ops on any axes |
| `layers`, `products`, `pooling`, `resize` | float layers |
| `logic`, `quantizers`, `codes` | comparisons, quantizers, and integers as QDQ holds them |
| `recurrent`, `spectra` | recurrent layers and Fourier transforms |
| `overflow` | how the source's integers wrap around |
| `samples` | takes one sample out of a batch that left the first axis |
| `plugged`, `refusals` | source ops that a plugin translates, and those that nothing does |
| `idioms` | finds what a source spells with several ops, once the graph is whole |
"""

from qir_frontends.builder.core import Builder, SourceInput, lower, naming
from qir_frontends.builder.values import Const, Tensor, Value
