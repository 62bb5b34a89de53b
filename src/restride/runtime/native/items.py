"""The jobs of an indexed copy on a GPU: one for the items, after the jobs that upload an index from the host."""

from typing import cast

import numpy as np

from restride.backends.cpu.indexing import Index, Indexing, find_overwritten, first_out_of_range, pack_entries
from restride.backends.cuda import tuning
from restride.backends.cuda.work import ITEMS, UPLOAD, add_job
from restride.backends.nest import Element, Nest, merge_loops, start_nest
from restride.jit import externs as c
from restride.jit.arena import reserve
from restride.jit.native import address, divide_up, local, local_words, python_object
from restride.jit.structs import WORD, Array
from restride.runtime.native.arrays import Strided
from restride.runtime.native.devices import DeviceBatch, add_between, allocate_beside

_WORDS = python_object("int64", np.dtype("int64"))


def add_items(batch: DeviceBatch, indexing: Indexing, nest: Nest, inputs: Array[int], result: Strided) -> bool:
    """`inputs` are the source and the two indices. `recipes.read_items` reads the job's numbers."""
    source = cast(Strided, inputs[0])
    numbers = cast(Array[int], reserve(batch, (7 + 2 * (indexing.source.rank + indexing.destination.rank)) * WORD))
    merge_loops(nest)
    if not (numbers and source.gpu | result.gpu):
        return False
    if not _move_indices(batch, indexing, inputs, source if source.gpu else result):
        return False
    if not add_between(batch, nest, source, result, ITEMS):
        return False
    job, count = batch.work_on_gpu.last, 3
    numbers[0], numbers[1], numbers[2] = indexing.count, indexing.ignores, indexing.ignored
    for side in range(2):
        index = indexing.destination if side else indexing.source
        job.forms[side].entry_bytes, job.forms[side].rank = 4 << index.is_wide if index.entries else 0, index.rank
        numbers[count], numbers[count + 1], count = index.entries, index.step, count + 2
        for digit in range(index.rank):
            numbers[count], numbers[count + 1], count = index.extents[digit], index.strides[digit], count + 2
    job.numbers, job.number_count = numbers, count
    return True


def _move_indices(batch: DeviceBatch, indexing: Indexing, inputs: Array[int], like: Strided) -> bool:
    """Check and upload each index that is on the host. Python deals with a bad entry, or a place named twice."""
    read, written = indexing.source, indexing.destination
    moves_read = read.entries != 0 and not cast(Strided, inputs[1]).gpu
    moves_written = written.entries != 0 and not cast(Strided, inputs[2]).gpu
    # Whether an item is ignored depends on both entries, so the host must be able to read both or neither.
    if indexing.ignores and read.entries and moves_read != moves_written:
        return False
    if moves_read and first_out_of_range(indexing, read, written) < indexing.count:
        return False
    if moves_written:
        if first_out_of_range(indexing, written, read) < indexing.count or not find_overwritten(batch, indexing):
            return False
        for word in range(divide_up(indexing.count, 64)):
            if indexing.overwritten[word]:
                return False
    return (not moves_read or _upload(batch, indexing, read, like)) and (
        not moves_written or _upload(batch, indexing, written, like)
    )


def _upload(batch: DeviceBatch, indexing: Indexing, index: Index, like: Strided) -> bool:
    """Point `index` at a copy on the device, whose memory its library reuses only for later work on the stream."""
    is_wide = index.is_wide != 0 and (indexing.ignores != 0 or index.extent > 1 << 31)
    shape, nest, no_element = local_words(1), local(Nest), local(Element)
    shape[0] = indexing.count if is_wide else divide_up(indexing.count, 2)
    nbytes = shape[0] * WORD
    packed = reserve(batch, nbytes) if nbytes <= tuning.MAX_UPLOAD_LAUNCHES * tuning.UPLOAD_BYTES else 0
    if not packed:
        return False
    scratch = allocate_beside(batch, like, c.NONE, 1, shape, _WORDS, nbytes)
    if not scratch:
        return False
    pack_entries(index, indexing.count, is_wide, packed)
    index.entries, index.step, index.is_wide = scratch.data, 4 << is_wide, is_wide
    c.memset(address(no_element), 0, Element.NBYTES)
    for piece in range(divide_up(nbytes, tuning.UPLOAD_BYTES)):
        start = piece * tuning.UPLOAD_BYTES
        start_nest(nest, no_element, 0, scratch.data + start)
        nest.table, numbers = packed + start, cast(Array[int], reserve(batch, WORD))
        job = add_job(batch, batch.work_on_gpu, UPLOAD, nest)
        if not job or not numbers:
            return False
        numbers[0], job.numbers, job.number_count = min(nbytes - start, tuning.UPLOAD_BYTES), numbers, 1
    return True
