"""The C generator, and what a plugin needs to add kernels or a target: see docs/c-kernels.md.

`schedule` fuses a graph into layers; a target gives each layer a `Kernel`; `planner` places the
buffers and orders the calls; `program` has the kernels write their functions; `component` makes
the result a part of someone's firmware.
"""

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, arithmetic_type, c_type
from qir_backends.c.kernel import Declined, Kernel, Tile, demand, first_fit
from qir_backends.c.portable.elementwise import Element, ScalarKernel
from qir_backends.c.portable.statements import Tensor
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer
from qir_backends.c.target import CTarget
