"""The C generator.

`schedule` fuses a graph into layers; a target gives each layer a `Kernel`; `planner` places the
buffers and orders the calls; `program` has the kernels write their functions; `header` describes
the result.
"""
