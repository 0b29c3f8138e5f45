"""Calibration and evaluation data."""

from qir.data.dataset import ArrayDataset, Batch, Dataset
from qir.data.sources import open_data

__all__ = ["ArrayDataset", "Batch", "Dataset", "open_data"]
