"""Lists that change during a call, sequences without an end, and numbers that no dtype holds."""

import itertools

import numpy as np
import pytest
import torch

import restride

from support.processes import run_python


def test_lists_that_change_between_any_two_steps_of_a_call():
    """A profiler's hook stands in for another thread: it refills the lists at the n-th call or return in Python."""
    run_python("""
        import itertools, sys
        import numpy as np, restride

        cube, row = np.arange(24.0).reshape(2, 3, 4), np.arange(2000.0)
        rows = [row] * 3

        def copied(dsts, srcs):
            restride.copyto_many(dsts, srcs)
            return np.zeros(0)

        cases = [
            (lambda items: copied([np.empty(2000) for _ in range(3)], items), rows, [row]),
            (lambda items: copied(items, rows), [np.empty(2000) for _ in range(3)], [np.empty(2000)] * 50),
            (restride.cat, rows, []),
            (restride.stack, rows, [row]),
            (restride.collate, rows, []),
            (lambda items: restride.rearrange(items, "n a -> a n"), rows, []),
            (lambda dims: restride.permute_copy(cube, dims), [2, 0, 1], [1, 0, 2]),
            (lambda dims: restride.flip(cube, dims), [0, 1, 2], [1]),
            (lambda size: restride.expand_copy(row, size), [2, 3, -1], [-1]),
            (lambda pads: restride.pad(cube, pads), [1, 2, 3, 4], [1, 1]),
            (lambda index: restride.index_select(row, 0, index), [5, 1, 7], [2]),
            (lambda scale: restride.contiguous(row, scale=scale), [2.0] * 2000, [3.0]),
        ]
        for call, before, after in cases:
            outcomes = []
            for items in (before, after):
                try:
                    outcomes.append(call(list(items)))
                except ValueError:
                    pass
            for step in itertools.count():
                items, events = list(before), itertools.count()

                def refill(*_):
                    if next(events) == step:
                        items[:] = after

                # Forget the recipes, so that the builtin has to call Python.
                restride.runtime.context.shared.recipes.clear()
                sys.setprofile(refill)
                try:
                    result = call(items)
                except ValueError:
                    result = None
                finally:
                    sys.setprofile(None)
                assert result is None or any(np.array_equal(result, each) for each in outcomes), (before, step)
                assert np.array_equal(call(list(before)), outcomes[0]), (before, step)
                if next(events) <= step or step == 60:
                    break
    """)


def test_no_builtin_reads_a_list():
    """It would read one twice, and could remember the first reading's key with the second one's plan."""
    array, context = np.ones((2, 3)), restride.runtime.context
    for dims, is_taken in (([1, 0], False), ((1, 0), True)):
        arguments = restride.ops.views._PERMUTE, (dims,), None, None, None, None
        assert (
            context.load_parts(context.VIEW)(context.shared, context.VIEW, array, None, *arguments) is not None
        ) == is_taken
    assert context.load_parts(context.PAIRS)(context.shared, context.PAIRS, (array.copy(),), (array, array)) is None


ENDLESS = [
    lambda: range(10**12),
    lambda: range(10**400),
    lambda: np.broadcast_to(0, 10**12),
    lambda: torch.zeros((), dtype=torch.int64).expand(10**12),
    itertools.count,
    lambda: (0 for _ in itertools.count()),
]
MATRICES = [np.ones((4, 4)), torch.ones(4, 4, requires_grad=True)]


@pytest.mark.parametrize("endless", ENDLESS)
@pytest.mark.parametrize("matrix", MATRICES)
def test_endless_sequences_are_refused(matrix, endless):
    calls = [
        lambda given: restride.permute_copy(matrix, given),
        lambda given: restride.flip(matrix, given),
        lambda given: restride.expand_copy(matrix, given),
        lambda given: restride.pad(matrix, given),
        lambda given: restride.quantize(matrix, "int8", block=given),
        lambda given: restride.dequantize(matrix, matrix, "int8", block=given),
        lambda given: restride.compile(restride.flip, np.ones(2), given),
        lambda given: restride.from_dlpack(np.ones(2)).mark_compact_shape_dynamic(0, given),
    ]
    # These take one integer or a sequence, and no iterator.
    if hasattr(endless(), "__getitem__"):
        calls += [
            lambda given: restride.roll(matrix, given),
            lambda given: restride.roll(matrix, 1, given),
            lambda given: restride.collate([matrix], size=given),
        ]
    for call in calls:
        with pytest.raises(ValueError, match="more than 1024 entries"):
            call(endless())


@pytest.mark.parametrize("error", [ValueError, IndexError])
@pytest.mark.parametrize("matrix", MATRICES)
def test_a_long_range_is_refused_as_an_index(matrix, error):
    for call in [
        lambda given: restride.index_select(matrix, 0, given),
        lambda given: restride.index_copyto(matrix * 1, (0, 1), given, matrix),
        lambda given: restride.index_copyto(matrix * 1, 0, [0], matrix, src_index=given),
    ]:
        for given in (range(10**12), range(0, -(10**400), -1)):
            with pytest.raises(error, match="out of range"):
                call(given)


def test_a_long_range_that_fits_is_an_index():
    array = np.arange(50_000)
    assert np.array_equal(restride.index_select(array, 0, range(-50_000, 50_000)), np.tile(array, 2))


@pytest.mark.parametrize("huge", [10**400, -(10**400)], ids=["positive", "negative"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_huge_numbers_are_refused(matrix, huge):
    for call in [
        lambda: restride.contiguous(matrix, scale=huge),
        lambda: restride.contiguous(matrix, bias=[huge], memory_format="preserve_format"),
        lambda: restride.pad(matrix, (1, 1), value=huge),
        lambda: restride.pad(matrix, (huge, 1)),
        lambda: restride.collate([matrix], value=huge),
        lambda: restride.collate([matrix], size=(huge, 4)),
        lambda: restride.expand_copy(matrix, (huge, 4, 4)),
        lambda: restride.repeat(matrix, "a b -> a b c", c=huge),
        lambda: restride.index_copyto(matrix * 1, 0, range(4), matrix, ignore_index=huge),
        lambda: restride.copyto(np.zeros(2), huge),
        lambda: restride.view(np.zeros(2), restride.Layout(abs(huge), 0)),
    ]:
        with pytest.raises(ValueError):
            call()
