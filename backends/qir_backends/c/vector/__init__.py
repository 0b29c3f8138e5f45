"""The vector generator: kernels written once, for every instruction set that describes itself.

A vector holds neighbouring channels of one pixel in 32-bit lanes. A kernel keeps a tile of such
vectors in registers, computes its layer's head into them, runs the elementwise nodes that follow
(the epilogue) on them, and narrows and stores the results.

An instruction set is three things: an `isa.Isa` says what it has and what that costs, a
`simd.Simd` spells each operation, and some `products.Product`s are its ways to multiply and add.
"""
