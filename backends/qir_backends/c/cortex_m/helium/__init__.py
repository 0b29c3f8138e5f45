"""Kernels for Helium, the vector extension of the Cortex-M55 and M85.

`simd` describes it to the vector generator, which writes every layer's epilogue. The sums are
Helium's own, because its dot product adds across the lanes into a scalar register, and because
they read rings of rows: `strips` copies a tile's inputs, for `dot` and `depthwise` to multiply.
"""
