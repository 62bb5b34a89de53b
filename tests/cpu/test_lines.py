"""Kernels that stream or cast from registers, peeled edges, networks of permutes, and aligned results."""

import math

import numpy as np
import pytest
from hypothesis import given

import restride
from restride.backends.cpu import toolbox
from restride.backends.cpu.kernels.shuffle import Network
from restride.backends.cpu.planner.schedule import KERNEL_CHOICES
from restride.backends.cpu.vectors import Tap
from restride.jit.target import host_target
from restride.plan.changes import unchanged
from restride.runtime import context

from support.configure import TUNINGS, configured
from support.guarded import Placement, assert_same_bits, bits
from support.strategies import generators

ALIGNED_PITCHES = {
    "transpose": ((192, 320), (1, 0)),
    "reversal": ((128, 3, 192), (2, 1, 0)),
    "channels": ((1280, 3), (1, 0)),
    "pixels": ((3, 1280), (1, 0)),
    "short rows": ((9, 7, 64), (1, 0, 2)),
    "long rows": ((3, 2, 448), (1, 0, 2)),
}


def placed(shape, order, dtype, at_end, slacks, result_dtype=None):
    """A permuted source, a destination, and all of the destination's memory."""
    view, result_dtype = np.empty(shape, dtype).transpose(order), result_dtype or dtype
    source, _ = Placement(view.shape, view.strides, at_end, slacks[0]).build(dtype, seed=1)
    strides = np.empty(view.shape, result_dtype).strides
    return source, *Placement(view.shape, strides, at_end, slacks[1]).build(result_dtype, seed=2)


def expect_copy(source, destination, memory, copy):
    model = memory.copy()
    window = np.ndarray(destination.shape, destination.dtype, model, destination.ctypes.data - memory.ctypes.data)
    np.copyto(bits(window), bits(source))
    if copy() is not None:
        assert np.array_equal(memory, model)
        return True
    return False


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("name", ALIGNED_PITCHES)
def test_whole_lines_at_every_misalignment(cpu_level, name, itemsize):
    for tuned in ("lines", "direct"):
        with configured(tuned=tuned, thread_count=2):
            for at_end, *slacks in ((True, 0, 0), (False, 16, 48), (True, itemsize, 64 - itemsize), (False, 1, 3)):
                source, out, memory = placed(*ALIGNED_PITCHES[name], f"V{itemsize}", at_end, slacks)
                assert expect_copy(source, out, memory, lambda: restride.contiguous(source, out=out))  # noqa: B023


@pytest.mark.parametrize("name", ALIGNED_PITCHES)
def test_aligned_pitches_are_streamed_from_registers(name):
    shape, order = ALIGNED_PITCHES[name]
    with configured(tuned="lines"):
        assert "from registers" in str(restride.explain(np.empty(shape, "f4").transpose(order)))


@pytest.mark.parametrize("tuned", ["default", "lines"])
@pytest.mark.parametrize("dtypes", [("u1", "f4"), ("u1", "f2"), ("f8", "f4")], ids="-".join)
@pytest.mark.parametrize("name", ["channels", "long rows"])
def test_casts_in_registers(cpu_level, tuned, name, dtypes):
    with configured(tuned=tuned):
        for slack in (0, 4, 16, 3):
            source, out, _ = placed(*ALIGNED_PITCHES[name], dtypes[0], slack == 0, (0, slack), dtypes[1])
            source[...] = np.random.default_rng(0).uniform(0, 255, source.shape)
            scale = np.float32([0.5, 3, -0.25])
            restride.contiguous(source, out=out, dtype=out.dtype, scale=scale[:, None], bias=1.5)
            working = np.promote_types(source.dtype, "f4")
            assert_same_bits(out, (source.astype(working) * scale[:, None] + np.float32(1.5)).astype(out.dtype))
        assert tuned == "lines" or "scratch" not in str(restride.explain(source, dtype=out.dtype))


def test_every_candidate_is_right():
    """The planner's rules may come to prefer any of them."""
    run_parts = context.load_parts(context.VIEW)
    contexts = [
        context.Context(toolbox.host_toolbox(**TUNINGS["lines"], forced=candidate))
        for candidate in range(4 * KERNEL_CHOICES)
    ]
    for shape, order in (*ALIGNED_PITCHES.values(), ((7, 5, 33, 3), (2, 3, 0, 1))):
        fitted = 0
        for forced in contexts:
            source, out, memory = placed(shape, order, "u2", True, (0, 0))
            arguments = forced, context.VIEW, source, out, unchanged, ()
            fitted += expect_copy(source, out, memory, lambda: run_parts(*arguments))  # noqa: B023
        assert fitted >= 3


def test_many_short_odd_dims():
    @given(generators)
    def copies(random):
        shape = [random.choice([3, 5, 7, 9, 11, 13]) for _ in range(random.randint(2, 4))]
        shape.insert(random.randint(0, len(shape)), 60_000 // math.prod(shape) | 65)
        order, dtype = random.sample(range(len(shape)), len(shape)), f"V{random.choice([1, 1, 2, 3, 4])}"
        source, out, memory = placed(shape, order, dtype, random.random() < 0.5, (0, 0))
        assert expect_copy(source, out, memory, lambda: restride.contiguous(source, out=out))

    copies()


@pytest.mark.skipif(host_target().vector_bytes < 64, reason="takes AVX-512")
def test_a_short_odd_dim_is_shuffled_into_whole_vectors():
    assert "11 stream(s)" in str(restride.explain(np.empty((11, 5000), "f2").T))
    assert "shuffle" in str(restride.explain(np.empty((500, 9, 19), "f2").transpose(0, 2, 1)))


@pytest.mark.parametrize("streams", [2, 3, 4, 7, 11, 16])
def test_a_network_is_taken_only_where_it_saves_permutes(streams):
    taps = [Tap(stream, offset) for offset in range(64) for stream in range(streams)]
    network = Network([taps[start : start + 64] for start in range(0, len(taps), 64)], range(64), 1, 64)
    assert network.is_shorter() == (streams > 3)


def test_a_large_result_starts_on_a_line_and_is_an_ordinary_array():
    matrix = np.arange(1 << 20, dtype="f4").reshape(1024, 1024)
    for _ in range(2):
        result = restride.contiguous(matrix.T)
        assert result.ctypes.data % 64 == 0 and result.flags.owndata and result.base is None
        result.resize((1500, 1024), refcheck=False)
        assert np.array_equal(result[:1024], matrix.T) and not result[1024:].any()
    assert np._core.multiarray.get_handler_name(np.empty(1 << 20)) == "default_allocator"
