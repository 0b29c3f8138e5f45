"""Kernels for x86 processors, written once for AVX2 and for AVX-512."""
