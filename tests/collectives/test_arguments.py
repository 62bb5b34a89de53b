"""Bad arguments are refused before anything is sent, and leave the group usable."""

import sys
import uuid

import numpy as np
import pytest

import restride
from restride.arrays.operand import Description


@pytest.fixture
def group():
    with restride.Group(str(uuid.uuid4()), 0, 1) as group:
        yield group


def norm(group, **changes):
    usual = {"x": np.ones((2, 4), "f4"), "residual": np.ones((2, 4), "f4"), "weight": np.ones(4, "f4")}
    return group.all_reduce_rms_norm(**usual | changes)


def read_only():
    x = np.ones(4)
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("", 0, 1), ValueError, "name=''"),
        ((7, 0, 1), TypeError, "name=7"),
        (("a", 2, 2), ValueError, "rank=2 .* 0 to 1"),
        (("a", -1, 2), ValueError, "rank=-1"),
        (("a", "0", 2), TypeError, "rank='0'"),
        (("a", 0, 0), ValueError, "world_size=0 .* 1 to 16"),
        (("a", 0, 17), ValueError, "world_size=17 .* 1 to 16"),
        (("a", 0, 1, 0), ValueError, "timeout=0"),
        (("a", 0, 1, float("nan")), ValueError, "timeout=nan"),
        (("a", 0, 1, "5"), TypeError, "timeout='5'"),
    ],
)
def test_bad_groups(arguments, error, message):
    with pytest.raises(error, match=message):
        restride.Group(*arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda group: group.all_reduce([1.0]), TypeError, "x is a list"),
        (lambda group: group.all_reduce(np.float64(1)), TypeError, "scalar"),
        (lambda group: group.all_reduce(read_only()), ValueError, "read-only"),
        (lambda group: group.all_reduce(np.ma.ones(4)), TypeError, "masked"),
        (lambda group: group.all_reduce(np.ndarray(4, float, np.ones(1), 0, (0,))), ValueError, "share memory"),
        (lambda group: group.all_reduce(np.ones(4), "mean"), ValueError, "op='mean'.*'avg'"),
        (lambda group: group.all_reduce(np.ones(4), ["sum"]), TypeError, r"op=\['sum'\]"),
        (lambda group: group.all_reduce(np.ones(4), algorithm="ring"), ValueError, "algorithm='ring'.*'two_shot'"),
        (lambda group: group.all_reduce(np.ones(4, np.int32), "avg"), TypeError, "avg.*int32"),
        (lambda group: group.all_reduce(np.ones(4, bool)), TypeError, "bool.*bfloat16"),
        (lambda group: group.all_reduce(np.ones(4, complex)), TypeError, "complex128"),
        (lambda group: group.all_gather(np.ones(4, object)), TypeError, "references"),
        (lambda group: group.all_gather(np.ones(4), out=np.ones(4)), ValueError, r"\(4,\).*\(1, 4\)"),
        (lambda group: group.all_gather(np.ones(4), out=np.ones((1, 4), "f4")), TypeError, "float32.*float64"),
        (lambda group: group.reduce_scatter(np.ones(())), ValueError, "dim 0"),
        (lambda group: group.reduce_scatter(np.ones(4, int), "avg"), TypeError, "avg"),
        (lambda group: group.reduce_scatter(np.ones(4), out=read_only()), ValueError, "read-only"),
        (lambda group: group.broadcast(np.ones(4), root=1), ValueError, "root=1"),
        (lambda group: group.empty((2, -1), "float32"), ValueError, "shape=.*negative"),
        (lambda group: group.empty((1 << 40, 1 << 40), "float32"), ValueError, "shape=.*bytes"),
        (lambda group: group.empty(2.5, "float32"), TypeError, "shape=2.5"),
        (lambda group: group.empty(2, "flaot"), TypeError, "not a dtype"),
        (lambda group: group.empty(2, object), TypeError, "references"),
        (lambda group: group.all_to_all(np.ones(())), ValueError, "dim 0"),
        (lambda group: group.all_to_all(np.ones(4), np.ones((2, 2))), ValueError, r"\(2, 2\).*\(4,\)"),
        (lambda group: group.all_to_all(np.ones(4), np.ones(4, int)), TypeError, "int64.*float64"),
        (lambda group: group.all_to_all(np.ones(4), read_only()), ValueError, "read-only"),
        (lambda group: group.all_to_all(np.ones(4), input_split_sizes=[3]), ValueError, "input_split_sizes.*add up"),
        (lambda group: group.all_to_all(np.ones(4), output_split_sizes=[2, 2]), ValueError, "expected 1 sizes"),
        (lambda group: group.send(np.ones(4), 0), ValueError, "dst=0 is this rank"),
        (lambda group: group.recv(np.ones(4), -1), ValueError, "src=-1"),
        (lambda group: group.recv(np.ones(4), None), TypeError, "src=None"),
        (lambda group: norm(group, x=np.ones((2, 4))), TypeError, "float64.*bfloat16"),
        (lambda group: norm(group, x=np.ones((), "f4")), ValueError, "no dims"),
        (lambda group: norm(group, residual=np.ones((4, 2), "f4")), ValueError, "residual has shape"),
        (lambda group: norm(group, residual=np.ones((2, 4), "i4")), TypeError, "residual has dtype int32"),
        (lambda group: norm(group, weight=np.ones(2, "f4")), ValueError, r"weight has shape .*\(4,\)"),
        (lambda group: norm(group, weight=None), TypeError, "weight is a NoneType"),
        (lambda group: norm(group, eps=-1.0), ValueError, "eps=-1.0"),
        (lambda group: norm(group, eps=[1]), TypeError, "eps="),
        (lambda group: norm(group, x=(x := np.ones((2, 4), "f4")), residual=x), ValueError, "residual overlaps x"),
        (lambda group: norm(group, out=(x := np.ones((2, 4), "f4")), residual=x), ValueError, "out overlaps residual"),
    ],
)
def test_bad_calls(group, call, error, message):
    # So that the builtin, too, is offered the bad call.
    group.all_reduce(np.ones(4))
    group.all_to_all(np.ones(4))
    norm(group)
    with pytest.raises(error, match=message):
        call(group)
    assert group.all_gather(np.ones(1)).tolist() == [[1]]


def test_a_closed_group_refuses_every_call(group):
    x = np.ones(4)
    group.all_reduce(x)
    group.close()
    others = (
        lambda _: group.barrier(),
        lambda _: norm(group),
        lambda x: group.empty(4, x.dtype),
        lambda x: group.send(x, 0),
    )
    for call in (group.all_reduce, group.all_gather, group.reduce_scatter, group.broadcast, group.all_to_all, *others):
        with pytest.raises(restride.CollectiveError, match="closed"):
            call(x)


def test_other_systems_are_told_so(monkeypatch):
    monkeypatch.setattr("restride.collectives.host.channel.IS_LINUX", False)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(NotImplementedError, match=r"need Linux.*darwin"):
        restride.Group("a", 0, 1)


def test_only_all_reduce_takes_cuda_arrays(group, monkeypatch):
    on_device = restride.arrays.operand(np.ones(4))._replace(
        description=Description((4,), (8,), np.dtype(float), "cuda:0")
    )
    monkeypatch.setattr(restride.arrays, "operand", lambda *arguments, **options: on_device)
    with pytest.raises(TypeError, match="cuda:0"):
        group.all_gather(object())
