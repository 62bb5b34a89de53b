"""Run this folder's tests on Windows under Wine, on ARM Linux under QEMU, and on free-threaded Python, all at once.

The first run installs each Python from conda-forge, and its wheels with pip, in .venv/platforms.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".venv" / "platforms"
_GLIBC = "2.28"
_STEP_SECONDS = 600
_DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
_WHEELS = [*_DEPENDENCIES, "flatbuffers", "pytest"]
# pip reads markers for the system that it runs on, and so would leave out colorama. The latest typer needs pydantic,
# which needs bcryptprimitives.dll, which Wine 8 lacks.
_FOR_WINE = "colorama", "typer<0.22"
# .NET, the browser, entries in the user's menus, the debugger, and WMI, through which `platform` crashes Wine 8.
_UNWANTED_IN_WINE = "mscoree", "mshtml", "winemenubuilder.exe", "winedbg.exe", "wbemprox"
_ADVICE = {
    "micromamba": "it installs the other Pythons from conda-forge, and is a single program to put on PATH",
    "wine": "Debian and Ubuntu have it in the packages wine and wine64",
    "qemu-aarch64": "Debian and Ubuntu have it in the package qemu-user",
}


class Python(NamedTuple):
    """`program` lies in the conda environment, and is started through `emulator`."""

    name: str
    conda_platform: str
    conda_packages: list[str]
    wheel_abi: str
    wheel_platforms: list[str]
    program: str = "bin/python"
    emulator: tuple[str, ...] = ()
    more_wheels: tuple[str, ...] = ()

    @property
    def folder(self):
        return HOME / self.name


def _manylinux(machine):
    return [f"manylinux{glibc}_{machine}" for glibc in ("_2_28", "_2_27", "2014")]


_QEMU = "qemu-aarch64", "-cpu", "cortex-a72", "-L", str(HOME / "arm/python/aarch64-conda-linux-gnu/sysroot")
_ARM_PACKAGES = ["python=3.12", f"sysroot_linux-aarch64>={_GLIBC}"]
PYTHONS = [
    Python("arm", "linux-aarch64", _ARM_PACKAGES, "cp312", _manylinux("aarch64"), emulator=_QEMU),
    Python("windows", "win-64", ["python=3.12", "ucrt"], "cp312", ["win_amd64"], "python.exe", ("wine",), _FOR_WINE),
    Python("free-threaded", "linux-64", ["python=3.14.*=*_cp314t"], "cp314t", _manylinux("x86_64")),
]


def _run(command, **environment):
    # Pipes, because under Wine Python cannot start if a standard stream is a file.
    return subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | environment,
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=_STEP_SECONDS,
        check=True,
    ).stdout


def _install(python):
    stamp, wanted = python.folder / "installed", repr((python, _WHEELS))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(python.folder, ignore_errors=True)
    python.folder.mkdir(parents=True)
    conda = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--override-channels"]
    conda += ["--prefix", python.folder / "python", "--platform", python.conda_platform, *python.conda_packages]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
    pip += ["--target", python.folder / "wheels", "--abi", python.wheel_abi]
    pip += ["--python-version", python.wheel_abi.strip("cpt"), *(f"--platform={tag}" for tag in python.wheel_platforms)]
    with ThreadPoolExecutor() as pool:
        steps = (
            pool.submit(_run, conda, CONDA_OVERRIDE_GLIBC=_GLIBC),
            pool.submit(_run, [*pip, *_WHEELS, *python.more_wheels]),
        )
        for step in steps:
            step.result()
    stamp.write_text(wanted)


def _test(python, pytest_options):
    paths = [str(path) for path in (ROOT / "src", python.folder / "wheels")]
    with tempfile.TemporaryDirectory() as scratch:
        environment = {"PYTHONPATH": os.pathsep.join(paths), "RESTRIDE_CACHE_DIR": f"{scratch}/kernels"}
        if python.emulator == _QEMU:
            environment["RESTRIDE_TEST_EMULATOR"] = shlex.join(_QEMU)
        if python.name == "windows":
            environment = {
                "PYTHONPATH": ";".join(f"Z:{path}" for path in paths),
                "RESTRIDE_CACHE_DIR": f"Z:{scratch}/kernels",
                "WINEPREFIX": str(python.folder / "wine"),
                "WINEDEBUG": "-all",
                # Wine names files in the locale's encoding.
                "LC_ALL": "C.UTF-8",
                # Microsoft's C library in place of Wine's.
                "WINEDLLOVERRIDES": f"ucrtbase=n,b;{','.join(_UNWANTED_IN_WINE)}=",
            }
        # Without bytecode, a test's second process would compile every module again, which is slow under emulation.
        environment["PYTHONDONTWRITEBYTECODE"] = ""
        # The conftest.py of the whole suite needs Hypothesis.
        pytest = ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "tests/platforms", *pytest_options]
        return _run([*python.emulator, python.folder / "python" / python.program, *pytest], **environment)


def _check(python, pytest_options):
    """Whether it passed, and what to print."""
    start = time.monotonic()
    try:
        _install(python)
        output = _test(python, pytest_options)
        # Wine may exit with 0 after a crash, so pytest's own summary has to be there.
        passed = bool(re.search(r"\d+ passed.* in [\d.]+s", output))
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        passed, output = False, f"{os.fsdecode(error.output or '')}{error}\n"
    return passed, f"{python.name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s\n{output}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other options go to pytest.")
    parser.add_argument("--only", choices=[python.name for python in PYTHONS])
    options, pytest_options = parser.parse_known_args()
    pythons = [python for python in PYTHONS if options.only in (None, python.name)]
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("error: the other Pythons run on x86-64 Linux only. To test this system, run pytest tests/platforms")
    needed = ["micromamba", *(python.emulator[0] for python in pythons if python.emulator)]
    if missing := [tool for tool in needed if not shutil.which(tool)]:
        sys.exit("\n".join(f"error: {tool} is not installed: {_ADVICE[tool]}" for tool in missing))
    all_passed = True
    with ThreadPoolExecutor(len(pythons)) as pool:
        for future in as_completed(pool.submit(_check, python, pytest_options) for python in pythons):
            passed, report = future.result()
            print(report, flush=True)
            all_passed &= passed
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
