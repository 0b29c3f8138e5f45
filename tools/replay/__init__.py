"""Compares what two versions of qir make of the zoo. See docs/replay.md."""
