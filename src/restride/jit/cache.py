"""Object code on disk. The folder holds code that will run, so it is private, and any doubt costs only a recompile."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from restride.system import is_private

_CHECKSUM_BYTES = hashlib.sha256().digest_size

# What identifies each kernel that this process has compiled or loaded.
loaded_kernels: set[object] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("RESTRIDE_CACHE_DIR", "").strip():
        return Path(os.path.expanduser(chosen))
    # Imported late, so that `make gpu-check` runs on a machine that lacks this package and has no network.
    import platformdirs

    return platformdirs.user_cache_path("restride")


def has(key: str) -> bool:
    return os.path.exists(f"{cache_folder()}/{key}.kernel")


def read(key: str) -> bytes | None:
    path = cache_folder() / f"{key}.kernel"
    try:
        if not (is_private(path.parent) and is_private(path) and path.is_file()):
            return None
        content = path.read_bytes()
    except OSError:
        return None
    checksum, object_code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return object_code if checksum == _checksum(key, object_code) else None


def write(key: str, object_code: bytes) -> None:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(folder):
            return
        # On Windows, `tempfile` would try one name after another for hours in a folder that refuses them all.
        temporary = folder / f"{os.urandom(8).hex()}.partial"
        try:
            with open(temporary, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(_checksum(key, object_code) + object_code)
            os.replace(temporary, folder / f"{key}.kernel")
        finally:
            temporary.unlink(missing_ok=True)


def _checksum(key: str, object_code: bytes) -> bytes:
    # With the key in it, one kernel's file cannot pass for another's.
    return hashlib.sha256(key.encode() + object_code).digest()
