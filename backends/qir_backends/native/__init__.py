"""The native backend: generated C, built for this machine and called from Python."""
