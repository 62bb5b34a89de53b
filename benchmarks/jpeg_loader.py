"""Times a DataLoader's pass over JPEG files on one thread: decode, resize, normalise and pad into batches.

python benchmarks/jpeg_loader.py

Unlike in `jobs.py`, the time includes decoding and resizing, which restride has no part in.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from jobs import COLLATORS, last_batch
from PIL import Image

import restride
from restride.cli.bench.timing import time_in_turns

SHORT_SIDE = 256
# ImageNet's usual sizes, as (width, height).
SIZES = ((500, 375), (375, 500), (500, 333), (640, 480))


def photo(generator):
    """Noise at every scale, and weaker the finer it is, so that it compresses about as a photograph does."""
    size = SIZES[generator.integers(len(SIZES))]
    pixels = np.full((size[1], size[0], 3), 128, np.float32)
    for cell in (128, 64, 32, 16, 8, 4, 2, 1):
        coarse = generator.integers(0, 256, (size[1] // cell, size[0] // cell, 3), np.uint8)
        layer = np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR), np.float32) - 128
        pixels += layer * 0.2 * cell**0.2
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            size = [round(side * SHORT_SIDE / min(image.size)) for side in image.size]
            return np.array(image.convert("RGB").resize(size, Image.Resampling.BILINEAR))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=256, help="how many files (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=15, help="the time for each rival (default: %(default)s)")
    arguments = parser.parse_args()
    restride.set_num_threads(1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        paths, generator = (
            [Path(folder, f"{number}.jpg") for number in range(arguments.images)],
            np.random.default_rng(0),
        )
        for path in paths:
            photo(generator).save(path, quality=90)
        print(f"{len(paths)} files of {np.mean([path.stat().st_size for path in paths]) / 1e3:.0f} KB on average")
        calls = {name: functools.partial(last_batch, Photos(paths), collate) for name, collate in COLLATORS.items()}
        expected, *others = (call() for call in calls.values())
        assert all(torch.equal(other, expected) for other in others), "the results differ"
        calls["no batching"] = functools.partial(last_batch, Photos(paths), list)
        seconds = time_in_turns(calls, arguments.seconds)
    for name, time in seconds.items():
        print(f"{name:12}{time * 1e3:8.1f} ms {time / seconds['restride']:6.2f}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
