"""AVX2 and AVX-512, described to the vector generator."""
