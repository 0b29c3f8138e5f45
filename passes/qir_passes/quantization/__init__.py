"""From a float network and some samples to the quantized stage. See docs/quantization.md."""
