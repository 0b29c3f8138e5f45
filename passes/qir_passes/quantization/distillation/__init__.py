"""The `distill` pass: refinement by the gradients of the float network's outputs."""
