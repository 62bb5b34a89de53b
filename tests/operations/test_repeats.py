"""The cache of repeated calls: what it skips, and what it must still check."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import restride
from restride.runtime import context
from restride.runtime.native.run_parts import add_repeat_cache

from support.configure import configured
from support.guarded import Placement, assert_same_bits


@pytest.fixture(autouse=True)
def empty_cache():
    add_repeat_cache()
    with configured():
        yield


def remember(call):
    for _ in range(3):
        call()


@contextmanager
def no_planning():
    with mock.patch.object(context.shared, "toolbox", None):
        yield


def scatter(x, y, index):
    restride.index_copyto(x, 1, index, y[:, :4])
    return x


def assign(x, y, index):
    x[:, index] = y[:, :4]
    return x


def copy_into(x, y, index):
    restride.copyto(x, y[::-1])
    return x


LINES = {
    "permute": (lambda x, y, i: restride.permute_copy(x, (1, 0)), lambda x, y, i: x.T),
    "cast": (lambda x, y, i: restride.contiguous(x, dtype="i8"), lambda x, y, i: x.astype("i8")),
    "out": (lambda x, y, i: restride.flip(x, (1,), out=y), lambda x, y, i: x[:, ::-1]),
    "cat": (lambda x, y, i: restride.cat([x, y[:, :0], y, x], 1), lambda x, y, i: np.hstack([x, y, x])),
    "stack": (lambda x, y, i: restride.stack([x, y], 2), lambda x, y, i: np.stack([x, y], 2)),
    "roll": (lambda x, y, i: restride.roll(x, 2, 1), lambda x, y, i: np.roll(x, 2, 1)),
    "fill": (
        lambda x, y, i: restride.pad(x, (1, 2), value=7),
        lambda x, y, i: np.pad(x, ((0, 0), (1, 2)), constant_values=7),
    ),
    "reflect": (lambda x, y, i: restride.pad(x, (2, 2, 2, 2), "reflect"), lambda x, y, i: np.pad(x, 2, "reflect")),
    "select": (lambda x, y, i: restride.index_select(x, 1, i), lambda x, y, i: x[:, i]),
    "scatter": (scatter, assign),
    "copyto": (copy_into, lambda x, y, i: y[::-1]),
}


@pytest.mark.parametrize("name", LINES)
def test_a_repeated_call_is_not_planned_and_follows_its_own_arrays(name):
    ours, theirs = LINES[name]

    def arrays(seed):
        x, y = (Placement((5, 9), (36, 4), at_end=False).build("i4", seed + at)[0] for at in range(2))
        return x, y, np.random.default_rng(seed).permutation(9)[:4] - 9 * (seed % 2)

    remember(lambda: ours(*arrays(0)))
    with no_planning():
        for seed in range(1, 6):
            assert_same_bits(ours(*arrays(seed)), theirs(*arrays(seed)))


def test_inputs_that_were_one_array_may_later_differ():
    x, y = np.arange(6), np.arange(6, 12)
    remember(lambda: restride.cat([x, x]))
    with no_planning():
        assert restride.cat([x, y]).tolist() == list(range(12))


def test_planes_that_are_interleaved_may_later_lie_elsewhere():
    planes = np.arange(4000).reshape(4, 1000)
    remember(lambda: restride.stack([planes[0], planes[1]], 1))
    assert_same_bits(restride.stack([planes[0], planes[3]], 1), np.stack([planes[0], planes[3]], 1))


def test_an_overlap_is_still_found():
    memory, index = np.arange(40), np.array([3, 2, 1, 0, 7, 6, 5, 4])
    remember(lambda: restride.flip(memory[:8], (0,), out=memory[16:24]))
    assert restride.flip(memory[:8], (0,), out=memory[4:12]).tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    values = np.arange(8)[::-1].copy()
    remember(lambda: restride.index_select(values, 0, index, out=np.empty(8, int)))
    assert restride.index_select(values, 0, index, out=index).tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


def test_an_index_is_still_checked_and_is_not_kept_alive():
    array, index = np.arange(5), np.array([4, 0, 2])
    remember(lambda: restride.index_select(array, 0, index))
    remember(lambda: restride.index_copyto(array, 0, index, np.array([4, 0, 2])))
    index[2] = 5
    with pytest.raises(IndexError):
        restride.index_select(array, 0, index)
    with pytest.raises(IndexError):
        restride.index_copyto(array, 0, index, np.array([9, 9, 9]))
    assert array.tolist() == [0, 1, 2, 3, 4]
    watched, index = weakref.ref(index), None
    gc.collect()
    assert watched() is None


def test_evenly_spaced_entries_may_later_be_others():
    image = np.arange(3000).reshape(1000, 3)
    remember(lambda: restride.index_select(image, 1, np.array([2, 1, 0])))
    assert_same_bits(restride.index_select(image, 1, np.array([1, 2, 1])), image[:, [1, 2, 1]])


def test_a_read_only_destination_is_still_refused():
    array, out = np.arange(5), np.zeros(5, int)
    remember(lambda: restride.copyto(out, array))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        restride.copyto(out, array)


def test_values_that_are_equal_may_have_other_bits():
    array = np.ones(2)
    remember(lambda: restride.pad(array, (1, 0), value=0.0))
    assert np.signbit(restride.pad(array, (1, 0), value=-0.0)[0])


def test_torch_still_sees_what_it_has_to():
    tensor, out = torch.ones(3, 2), torch.empty(3, 2)

    def rolled(tensor):
        return restride.roll(tensor, 1, 0)

    remember(lambda: (rolled(tensor), restride.copyto(out, tensor)))
    version = out._version
    with no_planning():
        restride.copyto(out, tensor)
        assert isinstance(rolled(tensor), torch.Tensor)
    assert out._version > version
    assert rolled(tensor.clone().requires_grad_()).grad_fn is not None
    other = torch.arange(6.0).reshape(3, 2)
    assert torch.equal(make_fx(rolled)(tensor)(other), other.roll(1, 0))
    assert torch.equal(torch.func.jvp(rolled, (tensor,), (other,))[1], other.roll(1, 0))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_the_builtin_declines_a_remembered_call_while_a_graph_is_traced(pre_dispatch):
    tensor, out, results = torch.ones(3, 2), torch.empty(3, 2), []
    builtin = context.load_parts(context.PAIRS)

    def copy(tensor):
        results.append(builtin(context.shared, context.PAIRS, (tensor,), (out,)))
        return tensor

    remember(lambda: copy(tensor))
    make_fx(copy, pre_dispatch=pre_dispatch)(tensor)
    assert results == [True, True, True, None]


@pytest.mark.parametrize("dtype", ["i4", "i8"])
@pytest.mark.parametrize("shape", [(50,), (50, 40), (3, 50)])
def test_a_selection_finds_a_bad_entry_wherever_it_is(shape, dtype):
    array, dim = np.ones(shape, "f4"), shape.index(50)
    for count in (5, 37, 9000):
        index = np.random.default_rng(0).integers(-50, 50, count).astype(dtype)
        remember(lambda: restride.index_select(array, dim, index))  # noqa: B023
        for position, entry in ((0, 50), (count // 2, -51), (count - 1, np.iinfo(dtype).max), (1, np.iinfo(dtype).min)):
            bad = index.copy()
            bad[position] = entry
            with pytest.raises(IndexError):
                restride.index_select(array, dim, bad)
        assert restride.index_select(array, dim, index).all()
