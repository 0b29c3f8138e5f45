"""Threshold folding: `fold` finds thresholds, and `compact` stores them in less space."""
