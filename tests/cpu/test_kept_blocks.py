"""The freed blocks that the allocator of NumPy results keeps."""

import sys

import pytest

from support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="blocks are kept only on Linux")

START = """
    import os, resource, numpy as np, restride
    restride.set_num_threads(1)

    def result(megabytes, value=1):
        return restride.contiguous(np.broadcast_to(np.full(1 << 20, value, "u1"), (megabytes, 1 << 20)))

    def mapped_megabytes():
        return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE") >> 20

    result(20)
    before = mapped_megabytes()
"""


def test_a_block_is_reused_and_its_result_still_owns_its_data():
    source = """
    address, other = result(48).ctypes.data, result(34, 2)
    again = result(44, 3)
    assert again.ctypes.data == address and again.flags.owndata and (again == 3).all() and (other == 2).all()
    for megabytes in (47, 60, 2):
        kept = min(len(again), megabytes)
        again.resize((megabytes, 1 << 20), refcheck=False)
        assert again[: min(kept, 44)].min() == 3 and not again[44:].any()
    """
    run_python(START + source)


def test_memory_stays_bounded_when_sizes_vary():
    source = """
    for megabytes in (33, 120, 70, 250, 41, 300, 90, 55, 160, 36, 100):
        assert result(megabytes, megabytes % 256)[-1, -1] == megabytes % 256
        assert mapped_megabytes() - before < 256 + 40
    assert mapped_megabytes() - before > 100
    """
    run_python(START + source)


def test_a_forked_child_keeps_none_of_its_parent_s_blocks():
    source = """
    held = result(40, 5)
    result(100), result(60)
    if (pid := os.fork()) == 0:
        is_small = mapped_megabytes() - before < 40 + 40
        os._exit(not (is_small and (result(100, 7) == 7).all() and (held == 5).all()))
    assert os.waitpid(pid, 0)[1] == 0 and (result(100, 9) == 9).all()
    """
    run_python(START + source)


def test_kept_blocks_give_way_under_a_limit():
    source = """
    result(200)
    resource.setrlimit(resource.RLIMIT_AS, (before + 330 << 20, resource.RLIM_INFINITY))
    assert result(260)[-1, -1] == 1
    """
    run_python(START + source)
