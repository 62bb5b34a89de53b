"""The parts of the check. Each is a process with a time limit, so none can stop the others."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import NamedTuple

_REPORTED_LINES = 150
_PASSING = re.compile(r"\[gw\d+\].* PASSED .*|tests/\S+::.*")


class Part(NamedTuple):
    name: str
    seconds: float
    command: list[str]


def _python(*arguments):
    return [sys.executable, *arguments]


def _pytest(workers, *arguments):
    # Other plugins on the machine may be slow or broken. A missing tool fails, where elsewhere it would skip.
    options = ["-p", "xdist", "-p", "no:cacheprovider", "--tb=short", "-vv", "-n", str(workers)]
    variables = ["PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "RESTRIDE_REQUIRE_TOOLS=1"]
    return ["env", *variables, *_python("-m", "pytest", *options, *arguments)]


def _sanitised(tool, keywords):
    # Without torch's cache each tensor is an allocation of its own, whose ends the sanitiser knows.
    sanitiser = ["compute-sanitizer", "--tool", tool, "--target-processes", "all", "--error-exitcode", "1"]
    # By default it gives up on a process that makes no CUDA call in its first seconds, as pytest's does not.
    options = ["--launch-timeout", "0", "--kernel-name", "kns=restride_"]
    # The padding keeps a read past one allocation from landing in the next.
    options += ["--report-api-errors", "no", "--padding", "32"] * (tool == "memcheck")
    tests = _pytest(2, "tests/cuda", "-m", "hardware", "-k", f"not all_reduce and ({keywords})")
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitiser, *options, *tests]


def _bench(device, *options):
    return _python("-m", "restride", "bench", "--device", device, *options)


_SUITES = ("over 16 MB", "indexed and padded", "quantising", "host and device")
_PROPERTIES = "any_strides or against_the_reference or any_layout or any_constant or random or test_ported or in_four"
_WITH_STAND_INS = "not test_benchmark and not test_libraries"

# The parts of a stage run at once, so each that is timed has a stage of its own. The limits add up to under 8 minutes.
STAGES = [
    [
        Part("machine", 60, _python("-m", "gpu_check.machine")),
        Part("Vulkan adapters", 60, _python("-c", "import restride.vulkan; print(restride.vulkan.adapter_names())")),
        Part("CUDA tests", 170, _pytest(4, "tests/cuda", "-m", "hardware", "-k", _WITH_STAND_INS)),
        Part("CuPy, JAX, graphs and torch.compile", 170, _pytest(3, "tests/cuda/test_libraries.py")),
        Part("Vulkan tests", 170, _pytest(3, "tests/vulkan")),
        Part("sanitiser: memory", 170, _sanitised("memcheck", _PROPERTIES)),
        Part("sanitiser: races", 170, _sanitised("racecheck", "test_kernels or test_quantization")),
        # This fills torch.compile's cache on disk, which the timed runs would have no time for.
        *(
            Part(
                f"warming up: {suite}",
                170,
                ["sh", "-c", '"$@" >/dev/null', "-", *_bench("cuda", "--quick", "--match", suite)],
            )
            for suite in _SUITES[:3]
        ),
    ],
    *(
        [Part(f"CUDA times: {suite}", seconds, _bench("cuda", "--quick", "--match", suite))]
        for suite, seconds in zip(_SUITES, (45, 40, 35, 20))
    ),
    [Part("Vulkan times", 60, _bench("vulkan"))],
    [Part("CUDA sweep", 75, _python("-m", "gpu_check.sweep", "cuda"))],
    [Part("Vulkan sweep", 30, _python("-m", "gpu_check.sweep", "vulkan"))],
]


class Outcome(NamedTuple):
    part: Part
    verdict: str
    seconds: float
    output: str


def run_part(part, log):
    """Its output goes straight to the file `log`."""
    start = time.monotonic()
    with log.open("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            part.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            verdict = f"failed with status {process.returncode}" if process.wait(part.seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            # pytest then prints the failures so far.
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        output.seek(0)
        return Outcome(part, verdict, time.monotonic() - start, output.read())


def run_stages(stages, report):
    """Whether every part passed. The report is whole after each part, in case the machine is lost."""
    outcomes, logs = [], report.with_name(f"{report.stem}-logs")
    logs.mkdir(parents=True, exist_ok=True)
    for stage in filter(None, stages):
        with ThreadPoolExecutor(len(stage)) as pool:
            running = [pool.submit(run_part, part, logs / (re.sub(r"\W+", "-", part.name) + ".txt")) for part in stage]
            for finished in as_completed(running):
                outcomes.append(outcome := finished.result())
                print(f"{outcome.part.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
                report.write_text(_markdown(outcomes), "utf-8")
    return all(outcome.verdict == "passed" for outcome in outcomes)


def _markdown(outcomes):
    lines = ["# GPU check", "", "| part | result | seconds |", "| --- | --- | --- |"]
    lines += [f"| {part.name} | {verdict} | {seconds:.0f} |" for part, verdict, seconds, _ in outcomes]
    for part, _, _, output in outcomes:
        # The logs name every test as it starts and ends. Here only those that did not pass matter.
        printed = [line for line in output.splitlines() if line.strip() and not _PASSING.fullmatch(line)]
        if len(printed) > 2 * _REPORTED_LINES:
            printed[_REPORTED_LINES:-_REPORTED_LINES] = [f"[{len(printed) - 2 * _REPORTED_LINES} lines left out]"]
        lines += ["", f"## {part.name}", "", *(f"    {line}" for line in printed)] if printed else []
    return "\n".join(lines) + "\n"
