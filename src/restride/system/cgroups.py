"""Linux's limits on CPU time, as `docker run --cpus` and Kubernetes set them. The affinity mask does not show these."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
# A quota can change while the process runs, but reading it takes as long as a copy of several megabytes.
_KEPT_SECONDS = 5.0
_last_reading: tuple[float, dict[str, float]] = (-math.inf, {})


def recent_quotas() -> dict[str, float]:
    global _last_reading
    if time.monotonic() - _last_reading[0] >= _KEPT_SECONDS:
        _last_reading = time.monotonic(), read_quotas(_PROCESS)
    return _last_reading[1]


def read_quotas(process: Path) -> dict[str, float]:
    """The quota in CPUs, by inode, of each limited group that holds a process. `process` is its folder in /proc."""
    quotas = {}
    with contextlib.suppress(OSError, ValueError):
        for folder in _enclosing_groups(process):
            if cpus := _quota_of(folder):
                # Each container sees a group under a path of its own, but all see one inode.
                quotas[str(folder.stat().st_ino)] = cpus
    return quotas


def _enclosing_groups(process: Path) -> Iterator[Path]:
    """The folder of the process's own group and those of its ancestors, whose quotas also apply, as far as mounted."""
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        # Version 1 has a tree for each controller. Version 2 has one tree, and names no controller here.
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        if " - cgroup" not in line:
            continue
        mount, _, file_system = line.partition(" - ")
        (root, mount_point), (kind, *_, options) = map(_unescaped, mount.split(" ")[3:5]), file_system.split(" ")
        group = groups.get(kind) if kind == "cgroup2" or "cpu" in options.split(",") else None
        # A container may mount only its own part of the tree, which begins at `root`.
        if group and group.is_relative_to(root) and ".." not in (inside := group.relative_to(root)).parts:
            yield from (Path(mount_point, level) for level in (inside, *inside.parents))


def _quota_of(group: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        # No limit is "max" in version 2, and -1 in version 1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (group / name).read_bytes().split())
            return quota / period if min(quota, period) > 0 else None
    return None


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescaped(path: str) -> str:
    r"""mountinfo writes a space as \040."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
