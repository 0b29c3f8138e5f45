"""Calibration and evaluation data."""

from qir.data.constants import check_inputs, constant_for, note_constants
from qir.data.dataset import Batch, Dataset
from qir.data.reading import Reading
from qir.data.sources import open_data
