"""From an integer program back to float ops between quantizers, which QDQ and QONNX describe.

Steps take no part in integer arithmetic, so the steps that a program declares cannot be relied on
to explain it. Each tensor is given a *scale* instead, and everything else follows from the
multipliers: its stand-in holds its values times that scale.
"""

from qir_backends.onnx.raising.rules import raised

__all__ = ["raised"]
