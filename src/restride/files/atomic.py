"""Writing a file that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[tuple[Path, int]]:
    """The path and descriptor of a new, empty file that takes the place of `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device: expected the path of a file to write")
    # A link keeps pointing at the file, as it would after any other write.
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".restride-{secrets.token_hex(6)}.partial")
    try:
        with temporary.open("xb", buffering=0) as file:
            if target.exists():
                if not os.access(target, os.W_OK):
                    raise ValueError(f"{path} is read-only: expected a writable file, or a new path")
                shutil.copymode(target, temporary)
            yield temporary, file.fileno()
            # Without this a power cut could leave the new name on unwritten data.
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(f"{path} was not written: {error.strerror or error}") from None
    finally:
        if temporary.exists():
            temporary.unlink()
