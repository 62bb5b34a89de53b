import os
import subprocess
import sys
from pathlib import Path

from restride.backends.cuda import tuning
from restride.cli.bench import cuda, vulkan

from gpu_check import sweep
from gpu_check.parts import Part, run_stages


def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path):
    def part(name, code, seconds=60):
        return Part(name, seconds, [sys.executable, "-u", "-c", code])

    stages = [
        [part("crashes", "import os; print('so far'); os.abort()"), part("hangs", "import time; time.sleep(600)", 0.2)],
        [part("last", "print('figures')")],
    ]
    report = tmp_path / "new" / "report.md"
    assert not run_stages(stages, report)
    text = report.read_text()
    for expected in ("| crashes | failed", "| hangs | ran out of time", "| last | passed", "so far", "figures"):
        assert expected in text
    assert (tmp_path / "new" / "report-logs" / "crashes.txt").read_text() == "so far\n"


def test_it_runs_from_anywhere_without_make_or_platformdirs(tmp_path):
    (tmp_path / "platformdirs.py").write_text("raise ImportError")
    command = [sys.executable, Path(sweep.__file__).parent, "--match", "adapters"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, check=True)
    assert "| Vulkan adapters | passed" in (tmp_path / "build" / "gpu-report.md").read_text()


def test_the_sweep_names_real_constants_and_jobs():
    for constants, jobs in ((sweep.CUDA, cuda.JOBS), (sweep.VULKAN, [job.case.name for job in vulkan._JOBS])):
        for module, constant, values, names in constants:
            assert getattr(module, constant) not in values and names and set(names) <= set(jobs)


def test_the_sweep_goes_on_after_a_wrong_result():
    def measure(name):
        if tuning.LONG_ROW == 1:
            raise ValueError("wrong")
        return tuning.LONG_ROW

    usual = tuning.LONG_ROW
    assert list(sweep.sweep([(tuning, "LONG_ROW", (1, 2 * usual), ("job",))], measure)) == [
        "noise: 1.00 (job 1.00)",
        f"LONG_ROW = 1, from {usual}: FAILED with ValueError('wrong')",
        f"LONG_ROW = {2 * usual}, from {usual}: 2.00 (job 2.00)",
    ]
