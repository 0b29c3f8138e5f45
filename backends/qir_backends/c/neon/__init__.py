"""The vector unit of Arm64, with and without its dot products, described to the generator."""
