"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf, and the examples' options."""

import argparse
import gzip
import sys
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
BATCH = 120  # Over all ranks, so that any number of them take the same steps.


def parse_options(can_save: bool = True) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default=DIRECTORY)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=60_000, help="how many to train on")
    if can_save:
        parser.add_argument("--save", type=Path, help="a .npy file for the trained weights")
    return parser.parse_args()


def _read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        data = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(data, ">u4", dimensions, offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"cannot read {path}: {error} (Debian's package is dataset-fashion-mnist)")


def load(
    directory: Path, part: str, samples: int | None = None
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """`part` is "train" or "t10k". With `samples`, only that many are returned."""
    images = _read(directory / f"{part}-images-idx3-ubyte.gz", 3)[:samples]
    labels = _read(directory / f"{part}-labels-idx1-ubyte.gz", 1)[:samples]
    pixels = np.divide(images.reshape(len(images), -1), 255, dtype=np.float32)
    return pixels, labels.astype(np.int64)


def share_of(samples: int, rank: int, size: int) -> slice:
    """This rank's part of each whole batch."""
    if BATCH % size:
        sys.exit(f"a batch of {BATCH} does not divide among {size} ranks")
    return slice(rank, min(samples, 60_000) // BATCH * BATCH, size)
