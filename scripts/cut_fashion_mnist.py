"""Cut the shipped subset from the four Fashion-MNIST files: `cut_fashion_mnist.py FOLDER`."""

import gzip
import sys
from pathlib import Path

import numpy as np

TARGET = Path(__file__).parents[1] / "helpers/course/data/fashion_mnist.npz"


def cut(folder: Path, prefix: str, per_class: int) -> tuple[np.ndarray, np.ndarray]:
    """Keep the first `per_class` images of each class, in their original order."""

    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    kept = np.sort(np.concatenate([np.flatnonzero(labels == c)[:per_class] for c in range(10)]))
    return images[kept], labels[kept]


if __name__ == "__main__":
    train, test = cut(Path(sys.argv[1]), "train", 800), cut(Path(sys.argv[1]), "t10k", 200)
    np.savez_compressed(
        TARGET,
        train_images=train[0],
        train_labels=train[1],
        test_images=test[0],
        test_labels=test[1],
    )
