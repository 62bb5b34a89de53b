"""What a format gives to be a source or a destination. `file_formats.py` lists those that do.

Neither function writes anything, so `inspect`, `--dry-run` and `load` need no code for each format.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.files.checkpoint import Checkpoint
from restride.files.steps import Rule
from restride.files.writer import Contents, Filler


class Options(NamedTuple):
    """The arguments of a conversion that are not rules."""

    overwrite: bool = False
    # How a volume is stored. `matches` picks the arrays for the first two, or the one array for a .npy file.
    chunks: tuple[int, ...] | None = None
    compression: str | None = None
    zarr_format: int | None = None
    matches: tuple[str, ...] = ()
    # A source with a `shape` is raw: elements of `dtype` in C order, from `offset` on.
    shape: tuple[int, ...] | None = None
    dtype: np.dtype | None = None
    offset: int = 0


class Source(NamedTuple):
    """What the headers say. There are several `checkpoints` only in a folder with variants or components."""

    path: str
    format: str
    checkpoints: Sequence[Checkpoint]
    # Whatever else the format's own destination carries over.
    details: Any = None


class Plan(NamedTuple):
    """A conversion that has passed every check that needs no data."""

    # For each destination, the source's checkpoints after the rules.
    results: Sequence[Sequence[Checkpoint]]
    # The size of all that would be written, before any compression.
    nbytes: int
    # Gives empty files, and what `writer.write` is to put in each. They move into place if the block succeeds, and
    # vanish if it raises. A dry run enters it and raises.
    staged: Callable[[], AbstractContextManager[Mapping[Path, Contents | Filler]]]
    # Whether the files may take less than `nbytes`.
    may_compress: bool = False


Reader = Callable[[str, Options], Source]
# Takes a path for each rank.
Planner = Callable[[Source, Sequence[str], Sequence[Rule], Options], Plan]
