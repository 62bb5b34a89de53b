"""Writing files and folders that appear whole or not at all."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from restride.locks import uninterrupted

PARTIAL_NAMES = ".restride-*.partial"


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A new, empty file that takes the place of `path` if the block succeeds."""
    try:
        target = _target(os.fspath(path))
        temporary = target.with_name(_partial_name())
        try:
            temporary.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, temporary)
            yield temporary
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"{path} was not written: {error.strerror or error}") from None


def _target(path: str) -> Path:
    """The file that opening `path` would write. It takes a string because `Path` reads "new/" and "new/." as "new"."""
    if os.path.basename(path) in ("", ".", ".."):
        raise ValueError(f"{path!r} names a folder: expected the path of a file to write")
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError(f"{path} is a folder or a device: expected the path of a file to write")
        if not os.access(path, os.W_OK):
            raise ValueError(f"{path} is read-only: expected a writable file, or a new path")
    # A link keeps pointing at the file, as it would after any other write.
    if os.path.islink(path):
        return _target(os.path.join(os.path.dirname(path), os.readlink(path)))
    return Path(path)


@contextmanager
def replacing_in_folders(
    names: Mapping[Path, Sequence[str]], obsolete: Mapping[Path, Sequence[str]]
) -> Iterator[dict[Path, Path]]:
    """Gives a temporary folder for each folder in `names`, with new, empty files of those names.

    If the block succeeds, the files move into the real folder and the obsolete ones are removed. An existing folder is
    not itself replaced: it may be a mount point, or hold other things.
    """
    stages = {folder: (folder if folder.exists() else folder.parent) / _partial_name() for folder in names}
    removals, arrivals = [], []
    try:
        for folder, stage in stages.items():
            stage.mkdir()
            (stage / "new").mkdir()
            (stage / "old").mkdir()
            for name in names[folder]:
                _check_replaceable(folder, name)
                (stage / "new" / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / "new" / name).touch(exist_ok=False)
                if (folder / name).exists():
                    shutil.copymode(folder / name, stage / "new" / name)
            old = [folder / name for name in {*names[folder], *obsolete[folder]} if os.path.lexists(folder / name)]
            removals += [(path, stage / "old" / str(number)) for number, path in enumerate(old)]
            tops = dict.fromkeys(_outermost_new(folder, name) for name in names[folder])
            arrivals += [(stage / "new" / top, folder / top) for top in tops]
        yield {folder: stage / "new" for folder, stage in stages.items()}
        # With every old file out before a new one is in, not even kill -9 can leave a mixture that loads.
        _rename_all(removals + arrivals, list(stages.values()))
    except OSError as error:
        raise OSError(f"{', '.join(map(str, names))} was not written: {error.strerror or error}") from None
    finally:
        _discard(list(stages.values()))


@contextmanager
def replacing_folder(path: str) -> Iterator[Path]:
    """A new, empty folder that takes the place of `path` and of all that is in it, if the block succeeds."""
    target = Path(os.path.realpath(path))
    stage = target.parent / _partial_name()
    if os.path.ismount(target) or (target.exists() and not (target.is_dir() and os.access(target, os.W_OK))):
        raise ValueError(f"{path} is a file, a mount point or read-only: expected a folder that can be replaced")
    try:
        for folder in (stage, stage / "new", stage / "old"):
            folder.mkdir()
        if target.exists():
            shutil.copymode(target, stage / "new")
        yield stage / "new"
        _rename_all([(target, stage / "old" / "0")] * target.exists() + [(stage / "new", target)], [stage])
    except OSError as error:
        raise OSError(f"{path} was not written: {error.strerror or error}") from None
    finally:
        _discard([stage])


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    folder = parent / _partial_name()
    try:
        folder.mkdir()
        yield folder
    finally:
        _remove_scratch(folder)


@uninterrupted
def _remove_scratch(folder: Path) -> None:
    # A worker may still be writing there. Once the folder has another name, it can make no more files in it.
    with suppress(OSError):
        folder = folder.rename(folder.with_name(_partial_name()))
    shutil.rmtree(folder, ignore_errors=True)


def _partial_name() -> str:
    return PARTIAL_NAMES.replace("*", secrets.token_hex(6))


def _check_replaceable(folder: Path, name: str) -> None:
    path = folder / name
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise ValueError(f"{path} is read-only or not a file: expected a writable file, or a new folder")


def _outermost_new(folder: Path, name: str) -> Path:
    """The file itself, or the outermost folder around it that has to be made."""
    return next((parent for parent in reversed(Path(name).parents) if not (folder / parent).exists()), Path(name))


@uninterrupted
def _rename_all(renames: Sequence[tuple[Path, Path]], stages: Sequence[Path]) -> None:
    done = []
    try:
        for old, new in renames:
            old.rename(new)
            done.append((old, new))
    except BaseException:
        try:
            for old, new in reversed(done):
                new.rename(old)
        except OSError as error:
            raise OSError(f"{error}; the former files are in {', '.join(map(str, stages))}") from None
        raise
    for stage in stages:
        shutil.rmtree(stage / "old", ignore_errors=True)


@uninterrupted
def _discard(stages: Sequence[Path]) -> None:
    for stage in stages:
        shutil.rmtree(stage / "new", ignore_errors=True)
        # These fail, as they should, if they hold former files that could not be put back.
        for folder in (stage / "old", stage):
            with suppress(OSError):
                folder.rmdir()
