"""Each fault, with real processes."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from collectives.ranks import PATIENCE, run_ranks, started, wait_until

import restride
from restride import CollectiveError
from restride.collectives.host.segment import FOLDER, path_for
from restride.collectives.host.structs import JOINED, STATES


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def failure_of(group, call):
    """The message of the error that `call` must raise, after which the group must be closed."""
    with pytest.raises(CollectiveError) as caught:
        call()
    with pytest.raises(CollectiveError, match="closed"):
        group.all_reduce(np.ones(4))
    return str(caught.value)


def has_joined(name, rank):
    path = path_for(name)
    return path.exists() and path.read_bytes()[STATES.offset(rank=rank) :][:1] == bytes([JOINED])


def one_goes(me, how):
    group = me.group()
    group.all_reduce(np.ones(4))
    if me.rank == 1 and how == "killed with a child" and os.fork() == 0:
        # As a data loader's worker would, the child outlives its parent.
        me.meet()
        os._exit(0)
    if me.rank != 1:
        start = time.monotonic()
        message = failure_of(group, lambda: group.all_reduce(np.ones(1 << 20)))
        waited = time.monotonic() - start
        if how == "killed with a child":
            me.meet()
        return message, waited
    if how == "closed":
        group.close()
    elif how == "dropped":
        del group
    else:
        die()


@pytest.mark.parametrize("how", ["killed", "killed with a child", "closed", "dropped"])
def test_the_others_name_a_rank_that_goes(how):
    first, _, last = run_ranks(one_goes, 3, how)
    for message, waited in (first, last):
        assert message == ("rank 1 died" if "killed" in how else "rank 1 left the group")
        assert waited < 2


def killed_in_a_call(me):
    group, x = me.group(), np.zeros(1 << 18)
    group.all_reduce(x)
    if me.rank == 2:
        threading.Timer(0.05, die).start()

    def forever():
        while True:
            group.all_reduce(x)

    return failure_of(group, forever)


def test_a_rank_killed_in_the_middle_of_a_call():
    assert run_ranks(killed_in_a_call, 3) == ["rank 2 died", "rank 2 died", -signal.SIGKILL]


def leave_at_once(me):
    for round in range(15):
        with me.group() as group:
            x = np.full(10**round % 70_001, me.rank + round)
            group.all_reduce(x)
        assert (x == 6 + 4 * round).all()


def test_a_rank_may_leave_after_its_last_call_and_the_name_serves_again():
    assert run_ranks(leave_at_once, 4) == [None] * 4


def join(me, timeout=PATIENCE):
    try:
        with me.group(timeout) as group:
            return group.all_gather(np.array(me.rank)).tolist()
    except CollectiveError as error:
        return str(error)


def test_a_rank_that_never_joins():
    name = str(uuid.uuid4())
    assert run_ranks(join, 2, 0.3, only=[0], name=name) == ["rank 1 did not join within the timeout of 0.3 s"]
    assert not path_for(name).exists()


def one_is_late(me):
    with me.group() as group:
        group.all_reduce(np.ones(4))
        # Not the timeout of the joining, which a busy machine could miss.
        group._channel.timeout = 0.3 if me.rank == 0 else PATIENCE
        if me.rank == 1:
            me.meet()
        x, start = np.ones(4), time.monotonic()
        message = failure_of(group, lambda: group.all_reduce(x))
        if me.rank == 0:
            assert time.monotonic() - start >= 0.3
            me.meet()
    assert (x == 1).all()
    return message


def test_a_rank_that_misses_a_call_fails_too_when_it_comes():
    assert run_ranks(one_is_late, 2) == ["rank 1 did not arrive within the timeout of 0.3 s"] * 2


def interrupted(me):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with me.group() as group:
        group.all_reduce(np.ones(4))
        if me.rank == 0:
            # The timer's thread can only run because the wait has released the GIL.
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                group.all_reduce(np.ones(4))
        me.meet()
        return failure_of(group, group.barrier)


def test_ctrl_c_interrupts_a_wait():
    reason = "rank 0 was stopped by KeyboardInterrupt"
    assert run_ranks(interrupted, 2) == [f"the group is closed: {reason}", reason]


def interrupted_while_joining(me):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        me.group()


def test_ctrl_c_interrupts_the_joining():
    with started(interrupted_while_joining, 2, only=[0]) as running:
        wait_until(lambda: has_joined(running.name, 0))
        os.kill(running.processes[0].pid, signal.SIGINT)
        assert running.results() == [None]
    assert not path_for(running.name).exists()


def closed_during_a_wait(me, by):
    with me.group() as group:
        if me.rank == 0 and by == "thread":
            threading.Timer(0.2, group.close).start()
        elif me.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: group.close())
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            me.meet()
        message = failure_of(group, group.barrier)
        if me.rank == 0:
            me.meet()
    return message


@pytest.mark.parametrize("by", ["thread", "signal handler"])
def test_close_ends_a_wait(by):
    assert run_ranks(closed_during_a_wait, 2, by) == [
        "the group is closed: close() was called",
        "rank 0 left the group",
    ]


LARGE = 1 << 20
# The array and the call of most ranks, those of the odd one, and the two values that the message must have.
DISAGREEMENTS = [
    ((8, "f4", "all_reduce"), (9, "f4", "all_reduce"), "8 elements", "9 elements"),
    ((0, "f4", "all_reduce"), (LARGE, "f4", "all_reduce"), "(0 elements", f"{LARGE} elements"),
    ((LARGE, "f4", "all_reduce"), (LARGE + 1, "f4", "all_reduce"), f"{LARGE} elements", f"{LARGE + 1} elements"),
    ((8, "f4", "all_reduce"), (8, "i4", "all_reduce"), "float32", "int32"),
    ((8, "f2", "all_reduce"), (8, "bfloat16", "all_reduce"), " float16", "bfloat16"),
    ((8, "f4", "all_reduce"), (8, "f4", "all_reduce", "max"), "'sum'", "'max'"),
    ((8, "f4", "all_reduce"), (8, "f4", "all_reduce", "sum", "two_shot"), "one_shot", "two_shot"),
    ((9, "f4", "all_reduce"), (9, "f4", "reduce_scatter"), "all_reduce", "reduce_scatter"),
    ((8, "c16", "all_gather"), (8, "c8", "all_gather"), "complex128", "complex64"),
    ((8, "f4", "broadcast", 0), (8, "f4", "broadcast", 1), "root=0", "root=1"),
    ((8, "f4", "broadcast"), (8, "f4", "barrier"), "broadcast", "barrier"),
]


def disagree(me):
    for usual, odd, *values in DISAGREEMENTS:
        count, dtype, method, *options = odd if me.rank == 1 else usual
        x = np.full(count, me.rank + 1, dtype)
        arguments = () if method == "barrier" else (x, *options)
        with me.group() as group:
            message = failure_of(group, lambda: getattr(group, method)(*arguments))  # noqa: B023
        assert all(part in message for part in ["rank 0 and rank 2 called", "rank 1 called", *values]), message
        assert (x == me.rank + 1).all()


def test_all_ranks_report_a_disagreement_before_any_array_changes():
    assert run_ranks(disagree, 3) == [None] * 3


def test_ranks_that_disagree_on_the_world_size():
    with started(join, 2, only=[0]) as first:
        wait_until(lambda: has_joined(first.name, 0))
        messages = run_ranks(join, 3, only=[2], name=first.name) + first.results()
    assert messages == ["the ranks disagree: rank 2 has world_size=3, those before it 2"] * 2
    assert not path_for(first.name).exists()


def test_a_rank_cannot_join_twice():
    with started(join, 2, only=[0]) as first:
        wait_until(lambda: has_joined(first.name, 0))
        assert "rank 0 has already joined" in run_ranks(join, 2, only=[0], name=first.name)[0]
        assert run_ranks(join, 2, only=[1], name=first.name) + first.results() == [[0, 1]] * 2


def all_die(me):
    with me.group():
        me.meet()
        die()


def test_nothing_is_left_when_all_ranks_are_killed():
    name = str(uuid.uuid4())
    assert run_ranks(all_die, 3, name=name) == [-signal.SIGKILL] * 3
    assert not path_for(name).exists()


def test_a_name_left_by_a_crash_serves_again_with_another_size():
    with started(join, 2, only=[1]) as crashed:
        wait_until(lambda: has_joined(crashed.name, 1))
    assert path_for(crashed.name).exists()
    assert run_ranks(join, 3, name=crashed.name) == [[0, 1, 2]] * 3
    assert not path_for(crashed.name).exists()


def test_a_rank_killed_while_the_others_join():
    with started(join, 3, only=[0, 2]) as running:
        wait_until(lambda: has_joined(running.name, 0) and has_joined(running.name, 2))
        running.processes[1].kill()
        assert running.results() == ["rank 2 died", -signal.SIGKILL]
    assert not path_for(running.name).exists()


def run_with_private_shm(size, source):
    """Run in a mount namespace of its own, where /dev/shm is a new and small file system."""
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mounted += [f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    result = subprocess.run([*mounted, sys.executable, "-c", source], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


EIGHT_RANKS = """
import multiprocessing, os, numpy as np
from restride import CollectiveError, Group

def run(rank):
    try:
        with Group("small", rank, 8) as group:
            x = np.full(64 << 20, rank, np.int32)
            x[::1021] += np.arange(len(x[::1021]), dtype=np.int32)
            group.all_reduce(x)
            x[::1021] -= 8 * np.arange(len(x[::1021]), dtype=np.int32)
            os.write(1, f"{x.min()} {x.max()}\\n".encode())
    except CollectiveError as error:
        os.write(1, f"{error}\\n".encode())

ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(8)]
for step in ("start", "join"):
    for process in ranks:
        getattr(process, step)()
assert not any(process.exitcode for process in ranks) and not os.listdir("/dev/shm")
"""


def test_eight_ranks_reduce_256_mb_through_64_mb():
    assert run_with_private_shm("64m", EIGHT_RANKS) == ["28 28"] * 8


def test_too_little_space_is_an_error_at_set_up():
    messages = run_with_private_shm("64k", EIGHT_RANKS)
    assert len(messages) == 8
    assert all("bytes of shared memory in /dev/shm" in text and "No space left" in text for text in messages)


def crowded(me):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with me.group() as group:
        for round in range(300):
            x = np.full(256, round + me.rank)
            group.all_reduce(x)
            assert (x == 8 * round + 28).all()
        if me.rank == 0:
            time.sleep(1)
        start = time.process_time()
        group.barrier()
        return time.process_time() - start


def test_waiting_ranks_sleep_when_eight_share_a_core():
    assert max(run_ranks(crowded, 8)) < 0.1


def two_threads(me):
    def work(thread):
        partners = []
        for call in range(150):
            # One rank's call is tagged in the high half and the other's in the low half, whichever threads pair up.
            x = np.full(40_000, (1000 * thread + call) << 32 * me.rank)
            group.all_reduce(x)
            assert (x == x[0]).all() and (x[0] >> 32 * me.rank) & 0xFFFFFFFF == 1000 * thread + call
            partners.append(int(x[0]))
        return partners

    with me.group() as group, ThreadPoolExecutor(2) as pool:
        return sorted(result for results in pool.map(work, range(2)) for result in results)


def test_two_threads_use_one_group():
    first, second = run_ranks(two_threads, 2)
    assert first == second
    assert len(set(first)) == 300


def racing(me):
    shared, own = random.Random(0), random.Random(me.rank)
    with me.group() as group:
        for call in range(1500):
            pattern = np.arange(int(100_000 ** shared.random()) - 1, dtype=np.int32) + call
            x = pattern * (me.rank + 1)
            if me.rank and own.random() < 0.05:
                time.sleep(0.001)
            group.all_reduce(x, algorithm=shared.choice(["one_shot", "two_shot"]))
            assert (x == 6 * pattern).all()


def test_a_rank_races_ahead_while_sizes_change():
    assert run_ranks(racing, 3) == [None] * 3


def forked(me):
    with me.group() as group:
        if (child := os.fork()) == 0:
            try:
                os._exit("forked" not in failure_of(group, group.barrier) or bool(group.close()))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        return group.all_gather(np.array(me.rank)).tolist()


def test_a_forked_child_can_neither_use_nor_close_the_group():
    assert run_ranks(forked, 2) == [[0, 1]] * 2


@pytest.mark.parametrize("stem", ["../x", "/etc/x", "a\0b \udc80 é", "x" * 5000], ids=range(4))
def test_a_name_is_never_a_path_and_the_segment_is_private(stem):
    name = f"{stem}{uuid.uuid4()}"
    with started(join, 2, only=[0], name=name) as first:
        wait_until(lambda: has_joined(name, 0))
        assert path_for(name).resolve().parent == FOLDER.resolve()
        assert stat.S_IMODE(path_for(name).stat().st_mode) == 0o600
        assert run_ranks(join, 2, only=[1], name=name) + first.results() == [[0, 1]] * 2


@pytest.mark.parametrize("planted", ["open to all", "another user's", "link"])
def test_a_planted_file_is_refused_and_left_alone(planted, tmp_path, monkeypatch):
    monkeypatch.setattr("restride.collectives.host.segment.FOLDER", tmp_path)
    path, victim = path_for("name"), tmp_path / "victim"
    victim.write_text("precious")
    victim.chmod(0o666 if planted == "open to all" else 0o600)
    if planted == "another user's":
        if os.geteuid():
            pytest.skip("only root can give a file away")
        os.chown(victim, 12345, 12345)
    (path.symlink_to if planted == "link" else path.hardlink_to)(victim)
    with pytest.raises(CollectiveError, match=r"not private|symbolic links"):
        restride.Group("name", 0, 1)
    assert path.read_text() == "precious"


def test_users_with_the_same_name_do_not_meet(monkeypatch):
    ours = path_for("name")
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert path_for("name") != ours
