"""Calibration and evaluation data."""

from qir.data.dataset import ArrayDataset, Batch, Dataset

__all__ = ["ArrayDataset", "Batch", "Dataset"]
