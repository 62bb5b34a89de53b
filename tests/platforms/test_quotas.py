"""A container's CPU quota, in made-up copies of /proc/self and /sys/fs/cgroup."""

import json
import math
import os
import sys

import pytest

import restride
from restride.collectives.host import channel
from restride.system import cgroups

from support.configure import configured

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.fixture
def enter_group(tmp_path, monkeypatch):
    """On a machine with 64 CPUs. `root` is the part of the tree that is mounted, and `files` are in that."""

    def enter(membership, file_system, files, root="/"):
        for name, content in files.items():
            (path := tmp_path / "cgroup tree" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        mount = rf"37 36 0:33 {root} {tmp_path}/cgroup\040tree rw shared:9 - {file_system}"
        (tmp_path / "mountinfo").write_text(f"20 1 8:1 / / rw - ext4 /dev/root rw\n{mount}\n")

    monkeypatch.delenv("RESTRIDE_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(cgroups, "_last_reading", (-math.inf, {}))
    with configured():
        yield enter


def v1_files(quota, folder="."):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("group", "threads"),
    [
        (("0::/", V2, {"cpu.max": "200000 100000"}), 2),
        (("0::/", V2, {"cpu.max": "125000 50000"}), 3),
        (("0::/", V2, {"cpu.max": "1000 100000"}), 1),
        (("0::/", V2, {"cpu.max": "max 100000"}), 64),
        (("0::/", V2, {"cpu.max": "9900000 100000"}), 64),
        (("0::/a/b/c", V2, {"a/cpu.max": "300000 100000", "a/b/c/cpu.max": "800000 100000"}), 3),
        (("0::/a/b", V2, {"a/cpu.max": "max 100000", "a/b/cpu.max": "400000 100000", "c/cpu.max": "1 1"}), 4),
        (("0::/../elsewhere", V2, {"cpu.max": "200000 100000"}), 64),
        (("3:cpuset:/c\n2:cpu,cpuacct:/a/b\n0::/", V1, v1_files(500000, "a") | v1_files(-1, "a/b")), 5),
        (("2:cpu,cpuacct:/docker/a:1", V1, v1_files(200000), "/docker/a:1"), 2),
        (("2:cpu,cpuacct:/", "cgroup cgroup rw,cpuset", v1_files(200000)), 64),
        (("0::/", V2, {"cpu.max": "100000 0"}), 64),
        (("0::/", V2, {"cpu.max": ""}), 64),
        (("nonsense", V2, {}), 64),
    ],
)
def test_the_default_thread_count(enter_group, group, threads):
    enter_group(*group)
    assert restride.get_num_threads() == threads


def test_without_proc_there_is_no_quota(enter_group):
    assert restride.get_num_threads() == 64


def test_a_changed_quota_is_followed_and_a_chosen_count_wins(enter_group, monkeypatch):
    monkeypatch.setattr(cgroups, "_KEPT_SECONDS", 0)
    for cpus in 2, 6:
        enter_group("0::/", V2, {"cpu.max": f"{cpus}00000 100000"})
        assert restride.get_num_threads() == cpus
    monkeypatch.setenv("RESTRIDE_NUM_THREADS", "9")
    assert restride.get_num_threads() == 9


def test_ranks_spin_only_within_their_quota(enter_group):
    enter_group("0::/", V2, {"cpu.max": "250000 100000"})
    assert channel.can_all_run_at_once([channel.own_limits()] * 2)
    assert not channel.can_all_run_at_once([channel.own_limits()] * 3)


@pytest.mark.parametrize(("cores", "pod_cpus", "spins"), [([0, 1], 2, True), ([0], 2, False), ([0, 1], 1.5, False)])
def test_ranks_in_containers_of_their_own(cores, pod_cpus, spins):
    limits = [json.dumps([cores, {"pod": pod_cpus, container: 1}]).encode() for container in "ab"]
    assert channel.can_all_run_at_once(limits) == spins
