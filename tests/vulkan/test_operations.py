"""The CPU's cases and property tests, on buffers and on each packing."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import restride
from restride.backends.vulkan.device import Memory
from restride.backends.vulkan.schedule import Addressing, cut
from restride.plan.nest import DESTINATION, Loop, Nest
from restride.vulkan import upload

from support.guarded import bits
from support.operations import NAMES, Operation, check_operation, check_view_op_cases, random_operation, shape_for
from support.strategies import generators, random_placement, random_shape
from support.vulkan import DTYPES, PACKINGS, assert_holds, fits, noise, packing_for, put, small_bindings

pytestmark = pytest.mark.usefixtures("device")


def runner(packed_dim):
    def run(operation, array):
        source = put(array, packed_dim)
        result = operation(source)
        values = result.numpy()
        assert result.packed_dim == packing_for(values, source.packed_dim)
        return values

    return run


@pytest.mark.parametrize("packed_dim", PACKINGS)
def test_outside_cases(packed_dim):
    check_view_op_cases(runner(packed_dim))


@pytest.mark.parametrize("name", NAMES)
def test_against_the_reference(name, device):
    @given(generators)
    def check(random):
        shape = shape_for(random, name, random_shape(random, 3000, max_rank=random.choice([4, 4, 8])))
        dtype = np.dtype(random.choice(DTYPES))
        array, _ = random_placement(random, shape, dtype.itemsize).build(dtype)
        operation = random_operation(random, shape, name)
        expected = operation.expected(array)
        packings = PACKINGS if fits(device, shape) and (expected is None or fits(device, expected.shape)) else [None]
        check_operation(operation, array, runner(random.choice(packings)))
        if expected is not None:
            out = put(noise(expected.shape, dtype), random.choice(packings))
            assert operation(put(array, random.choice(packings)), out=out) is out
            assert_holds(out, expected)

    check()


@given(generators)
def test_transposes_of_several_tiles(random):
    shape = [random.choice([17, 32, 33, 64, 70, 131]) for _ in range(2)]
    for _ in range(random.randint(0, 2)):
        shape.insert(random.randint(0, len(shape)), random.randint(2, 5))
    array, dims = noise(shape, random.choice(DTYPES)), random.sample(range(len(shape)), len(shape))
    expected = array.transpose(dims)
    packings = PACKINGS if len(shape) < 4 or max(math.prod(shape[:2]), math.prod(expected.shape[:2])) < 2048 else [None]
    out = put(noise(expected.shape, array.dtype, 1), random.choice(packings))
    restride.permute_copy(put(array, random.choice(packings)), dims, out=out)
    assert_holds(out, np.ascontiguousarray(bits(expected)).view(array.dtype))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
@pytest.mark.parametrize("source", PACKINGS)
def test_copyto_between_packings(source, dtype):
    for shape in [(), (5,), (3, 6), (2, 5, 7, 3), (3, 18, 5, 21), (2, 8, 4, 16)]:
        array = noise(shape, dtype)
        tensor = put(array, source)
        for destination in PACKINGS:
            out = put(noise(shape, dtype, 1), destination)
            restride.copyto(out, tensor)
            assert_holds(out, array)
    restride.copyto(out, put(array[0, :, :1], source))
    assert_holds(out, np.broadcast_to(array[0, :, :1], shape).copy())


@pytest.mark.parametrize("name", ["cat", "stack"])
@given(generators)
def test_joins(name, random):
    shape = random_shape(random, 400, max_rank=4) or (3,)
    dim, dtype = random.randrange(-len(shape), len(shape)), random.choice(["u1", "i2", "i4", "i8"])
    parts = []
    for seed in range(random.randint(1, 5)):
        own = list(shape)
        own[dim] = random.randint(0, 9) if name == "cat" else own[dim]
        parts.append(noise(own, dtype, seed))
    expected = getattr(np, "concatenate" if name == "cat" else name)(parts, dim)
    if expected.ndim == 4 and math.prod(expected.shape[:2]) > 2048:
        return
    tensors = [put(part, random.choice(PACKINGS)) for part in parts]
    assert_holds(getattr(restride, name)(tensors, dim), expected)
    out = put(noise(expected.shape, dtype, 9), random.choice(PACKINGS))
    assert_holds(getattr(restride, name)(tensors, dim, out=out), expected)


@given(generators)
def test_strided_views_of_buffers_write_nothing_else(random):
    shape, dtype = random_shape(random, 5000, max_rank=4), np.dtype(random.choice(DTYPES))
    sides = []
    for seed in range(2):
        strides = [abs(stride) for stride in random_placement(random, shape, 1, writable=True).strides]
        flat = noise((sum(size * step for size, step in zip(shape, strides)) + random.randint(1, 3),), dtype, seed)
        sides.append((flat.copy(), restride.Layout(shape, tuple(strides)), upload(flat)))
    restride.copyto(*(restride.view(tensor, layout) for _, layout, tensor in sides))
    np.copyto(
        *(
            np.ndarray(shape, bits(flat).dtype, flat, 0, [step * dtype.itemsize for step in layout.stride])
            for flat, layout, _ in sides
        )
    )
    assert_holds(sides[0][2], sides[0][0])


def test_a_view_does_not_mistake_the_rest_of_its_buffer_for_padding():
    source, whole, longer = upload(np.ones(3, "u1")), upload(np.zeros(3, "u1")), upload(np.full(4, 7, "u1"))
    restride.copyto(whole, source)
    restride.copyto(restride.view(longer, "(3):(1)"), source)
    assert (whole.numpy().tolist(), longer.numpy().tolist()) == ([1, 1, 1], [1, 1, 1, 7])


def test_a_nested_view_of_a_buffer():
    array, layout = np.arange(48, dtype="u2"), "((4,3),4):((1,16),4)"
    for operation in (Operation("contiguous", (), {}), Operation("slice_copy", (0, 1, None, 3), {})):
        assert_holds(operation(restride.view(upload(array), layout)), operation(restride.view(array, layout)))


@pytest.mark.parametrize("packed_dim", PACKINGS)
@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("tile", [3, 4, 8])
def test_part_of_a_nested_dim_needs_no_temporary(tile, dtype, packed_dim):
    flat, layout = noise((36 * tile * tile,), dtype), f"(({tile},6),({tile},6)):(({tile},{6 * tile**2}),(1,{tile**2}))"
    matrix = flat.reshape(6, 6, tile, tile).transpose(0, 2, 1, 3).reshape(6 * tile, 6 * tile)
    source = restride.view(upload(flat), layout)
    for dim, start, step in itertools.product((0, 1), (1, tile), (1, 2, 5)):
        expected = matrix.take(range(start, 6 * tile - 1, step), dim)
        out = put(noise(expected.shape, dtype, 1), packed_dim)
        with mock.patch.object(Memory, "_allocate", side_effect=AssertionError("a temporary was allocated")):
            restride.slice_copy(source, dim, start, -1, step, out=out)
        assert_holds(out, expected)


def test_rows_that_meet_in_a_texel_go_to_different_dispatches():
    nest = Nest((Loop(3, (1, 1, 0)), Loop(6, (16, 4, 0))), (0, 3, 0))
    parts = list(cut([nest], Addressing(4, None), Addressing(4, -1, 32), 1 << 20))
    assert sorted(part.offsets[DESTINATION] for part in parts) == [3, 7, 11, 15]
    assert sum(part.size for part in parts) == nest.size


def test_copyto_many_is_one_submission(device):
    arrays = [noise((3, 5, 7), "u1"), noise((9, 2), "f4"), noise((0, 2), "f2"), noise((6,), "u1"), noise((4, 5), "f8")]
    expected = [*arrays[:3], np.broadcast_to(arrays[3].astype("f4"), (2, 6)), arrays[4]]
    outs = [
        put(noise(each.shape, each.dtype, 1), packing) for each, packing in zip(expected, itertools.cycle(PACKINGS))
    ]
    sources = [put(array, packing) for array, packing in zip(arrays, itertools.cycle(PACKINGS[::-1]))]
    with mock.patch.object(device, "submit", wraps=device.submit) as submit:
        restride.copyto_many(outs, sources)
    assert submit.call_count == 1
    for out, values in zip(outs, expected):
        assert_holds(out, values)


def test_copyto_many_takes_effect_in_order_and_only_if_all_pairs_are_good():
    arrays = [noise((5, 6), "f4", seed) for seed in range(3)]
    first, second, third = map(put, arrays, PACKINGS)
    with pytest.raises(ValueError, match="pair 1"):
        restride.copyto_many([second, third], [first, upload(noise((4,), "f4"))])
    assert_holds(second, arrays[1])
    restride.copyto_many([second, first, third], [first, third, second])
    for tensor, position in ((first, 2), (second, 0), (third, 0)):
        assert_holds(tensor, arrays[position])


@pytest.mark.parametrize("name", ["permute_copy", "rearrange", "pixel_shuffle", "flip", "unfold_copy"])
def test_copies_cut_for_small_bindings(name, device):
    @settings(max_examples=25)
    @given(generators)
    def check(random):
        shape = shape_for(random, name, random_shape(random, 1500, max_rank=4))
        array, operation = noise(shape, random.choice(DTYPES)), random_operation(random, shape, name)
        if (expected := operation.expected(array)) is not None and fits(device, expected.shape):
            out = put(noise(expected.shape, array.dtype, 1), random.choice(PACKINGS))
            source = put(array, random.choice([None, *PACKINGS]))
            with small_bindings(device, 272 + max(16, array.nbytes // random.randint(2, 5))):
                operation(source, out=out)
            assert_holds(out, expected)

    check()


@pytest.mark.parametrize("packed_dim", [-1, -2, -3])
def test_a_cut_through_a_merged_packed_dim(packed_dim, device):
    array = noise((3, 700), "u1")
    pattern = {-1: "b a -> 1 1 (a b)", -2: "b a -> 1 (a b) 1", -3: "b a -> (a b) 1 1"}[packed_dim]
    expected = restride.rearrange(array[:, :600], pattern)
    source, out = upload(array[:, :600]), put(noise(expected.shape, "u1", 1), packed_dim)
    with small_bindings(device, 1500):
        restride.rearrange(source, pattern, out=out)
    assert_holds(out, expected)


@pytest.mark.parametrize("packed_dim", PACKINGS)
def test_known_traps(packed_dim):
    run, batched = runner(packed_dim), noise((3, 5, 6, 7), "f2")
    check_operation(Operation("permute_copy", ((1, 2, 0),), {}), noise((27, 31, 31), "u1"), run)
    check_operation(Operation("permute_copy", ((0, -2, -1, 1),), {}), batched, run)
    check_operation(Operation("slice_copy", (packed_dim or 0, 1, None, 2), {}), batched, run)
    for index in range(-5, 5):
        check_operation(Operation("select_copy", (packed_dim or -1, index), {}), batched, run)


@pytest.mark.parametrize("packed_dim", PACKINGS)
def test_out_may_be_the_input(packed_dim):
    array = noise((3, 37, 37), "u1")
    tensor = put(array, packed_dim)
    assert_holds(restride.transpose_copy(tensor, 1, 2, out=tensor), array.transpose(0, 2, 1).copy())
    assert_holds(restride.cat([tensor], out=tensor), array.transpose(0, 2, 1).copy())


def test_the_highest_ranks():
    array, dims = noise((2,) * 14, "u1"), np.random.default_rng(0).permutation(14).tolist()
    check_operation(Operation("permute_copy", (dims,), {}), array, runner(None))
    assert restride.flip(upload(np.arange(3).reshape(3, *(1,) * 63)), (0,)).numpy().ravel().tolist() == [2, 1, 0]


def test_more_workgroups_than_one_dimension_holds(device):
    array = noise((7, 70, 131), "f4")
    with mock.patch.object(device, "max_workgroups", 16):
        for operation in (Operation("flip", ((2,),), {}), Operation("transpose_copy", (1, 2), {})):
            check_operation(operation, array, runner(None))


def test_upload_takes_torch_tensors_and_keeps_no_reference():
    host = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)
    tensor, transposed = upload(host, " Texture "), upload(host.T)
    host.zero_()
    assert (tensor.storage, tensor.packed_dim, tensor.dtype.name) == ("texture", -1, "bfloat16")
    assert tensor.numpy().T.tolist() == transposed.numpy().tolist() == np.arange(12).reshape(3, 4).T.tolist()
