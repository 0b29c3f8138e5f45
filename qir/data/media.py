"""Pictures, sound and tables, alone or in a folder: which of them a path holds."""

from pathlib import Path

from qir.data.dataset import Dataset
from qir.data.folders import classes_of, files_in
from qir.data.reading import Reading
from qir.errors import DataError
from qir.files import protect
from qir.ir import Graph

PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SOUND = {".wav"}
TABLES = {".csv", ".tsv"}


def open_media(path: Path, graph: Graph, reading: Reading) -> Dataset:
    """Only one kind of file is read, since others often lie beside it: an index of the recordings,
    or a plot of one."""
    (node,) = graph.data_inputs
    found = files_in(path) if path.is_dir() else [path]
    is_image = len(node.shape) > 2 and sorted(node.shape)[-2] > 1
    for kind in (PICTURES, SOUND, TABLES) if is_image else (SOUND, TABLES, PICTURES):
        if files := [file for file in found if file.suffix.lower() in kind]:
            break
    else:
        raise DataError(
            f"{path} has no pictures, WAV files or CSV files"
            if path.is_dir()
            else f"{path}: expected a .npy or .npz file, a picture, a CSV or WAV file, or a folder"
        )
    for file in files:
        protect(file, "a picture of the data" if kind is PICTURES else "a recording of the data")
    y = classes_of(path, files, reading.classes, graph)
    # Each reader's library is imported only if it is needed.
    if kind is SOUND:
        from qir.data.sound import SoundDataset

        return SoundDataset(files, y, node, reading)
    if kind is TABLES:
        from qir.data.tables import TableDataset

        return TableDataset(files, y, node, reading)
    from qir.data.images import ImageDataset

    return ImageDataset(files, y, node, reading)
