"""Generated code against NumPy, bit for bit, between guard pages."""

import numpy as np
import pytest
from hypothesis import given

import restride
from restride.backends.cpu import launch, toolbox
from restride.jit import compiler
from restride.jit.target import Target
from restride.plan.changes import unchanged
from restride.runtime.request import Request, check

from support.configure import TUNINGS, configured
from support.guarded import Placement, assert_same_bits, bits
from support.patterns import PATTERNS
from support.strategies import ITEMSIZES, generators, random_placement, random_shape


def check_copy(source_placement, destination_placement, dtype):
    """Returns the plan's decisions. The whole of the destination's memory is compared, gaps included."""
    source, _ = source_placement.build(dtype, seed=1)
    destination, memory = destination_placement.build(dtype, seed=2)
    expected, expected_memory = destination_placement.build(dtype, seed=2)
    np.copyto(bits(expected), bits(source))
    restride.copyto(destination, source)
    assert np.array_equal(memory, expected_memory)
    return str(restride.explain(source, out=destination))


@pytest.mark.parametrize("tuned", TUNINGS)
def test_any_layout_to_any_layout(cpu_level, tuned):
    @given(generators)
    def copies(random):
        shape, itemsize = random_shape(random), random.choice(ITEMSIZES)
        source = random_placement(random, shape, itemsize)
        with configured(tuned=tuned, thread_count=random.choice([1, 1, 2, 5])):
            check_copy(source, random_placement(random, shape, itemsize, writable=True), f"V{itemsize}")

    copies()


@pytest.mark.parametrize("tuned", ["direct", "cached", "staged", "streamed"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_kernel_kind(cpu_level, tuned, pattern):
    kind, shape, dtype, change = PATTERNS[pattern]
    view = change(np.empty(shape, dtype))
    with configured(tuned=tuned, thread_count=3):
        for at_end, slack in ((True, 0), (False, 0), (False, 21)):
            source = Placement(view.shape, view.strides, at_end)
            destination = Placement(view.shape, np.empty(view.shape, dtype).strides, at_end, slack)
            decisions = check_copy(source, destination, dtype)
    assert f"{kind}:" in decisions
    assert ("streaming" in decisions) == (tuned == "streamed")
    assert "threads      3" in decisions


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_same_generator_serves_neon(pattern):
    _, shape, dtype, change = PATTERNS[pattern]
    target = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"+neon"}))
    (plan,) = check(Request(unchanged, (), restride.arrays.operand(change(np.empty(shape, dtype))).description)).plans()
    kernel, hints, _ = toolbox.read_key(launch.schedule_of(plan, toolbox.host_toolbox(target))[0].key)
    text = compiler.assembly(str(toolbox.kernel_code(kernel, hints, target)), target)
    assert kernel.kind == "plain" or "\tq" in text or ".16b" in text


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8])
def test_every_small_batched_transpose_with_a_short_last_vector(itemsize):
    for rows, columns in ((2, 10), (10, 2), (3, 7), (5, 4), (2, 9), (3, 3)):
        view = np.empty((3, 7, rows, columns), f"V{itemsize}").transpose(1, 0, 3, 2)
        check_copy(Placement(view.shape, view.strides), Placement(view.shape, view.copy().strides), view.dtype)


def test_past_the_limit_on_kernels_new_patterns_compile_nothing():
    array = np.random.default_rng(0).integers(0, 256, 1 << 16, dtype=np.uint8)
    restride.contiguous(array[::77])
    with configured(tuned={"max_kernels": 0}):
        before = restride.cache_info().kernels
        for rows in range(2, 30):
            batch = array[: 64 * 7 * rows].reshape(64, rows, 7)
            assert_same_bits(restride.permute_copy(batch, (0, 2, 1)), batch.transpose(0, 2, 1))
    assert restride.cache_info().kernels == before


def test_offsets_past_32_bits():
    # Untouched pages of zeros cost nothing, so only the rows that are set take memory.
    base = np.zeros((70, 1 << 26), np.uint8)
    base[:, :100] = np.random.default_rng(0).integers(0, 256, (70, 100))
    assert_same_bits(restride.contiguous(base[:, :100].T), base[:, :100].T)
    restride.copyto(base[::-1, 200:300], base[:, :100].copy(order="F"))
    assert_same_bits(base[::-1, 200:300], base[:, :100])


def test_more_than_2_to_the_31_elements():
    row = np.random.default_rng(0).integers(0, 256, 65_537, dtype=np.uint8)
    result = restride.contiguous(np.broadcast_to(row[::-1], (32_769, row.size)))
    assert result.size > 1 << 31
    assert (result[::-61] == row[::-1]).all()
