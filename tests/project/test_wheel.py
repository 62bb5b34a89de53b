import subprocess
import sys
import zipfile

from support.cases import ROOT
from support.processes import run_python


def test_the_wheel_is_pure_and_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("restride-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site" / "restride" / "py.typed").exists()
    source = "import numpy, restride; print(restride.flip(numpy.arange(3), [0]), restride.__file__)"
    assert run_python(source, PYTHONPATH=tmp_path / "site").startswith(f"[2 1 0] {tmp_path}")
