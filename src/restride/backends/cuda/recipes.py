"""The function that a `Queue` traces into recipes: from a job's addresses and sizes to its launches, as integers."""

from collections.abc import Collection, Iterator
from typing import Annotated

from restride.backends.cuda import batch
from restride.backends.cuda.driver import CudaDevice
from restride.backends.cuda.indexed import ItemCopies, Places, Upload, report_of, schedule_items
from restride.backends.cuda.jobs import FILL, ITEMS, MEMBER, UPLOAD, IndexForm
from restride.backends.cuda.kernel import KernelSpec, generate, multiplier_and_shift
from restride.backends.cuda.planner import as_problem, make_schedule
from restride.backends.cuda.problem import Launch
from restride.backends.nest import Element, conversions
from restride.jit.structs import Array, Inline, Struct
from restride.plan.index import Digit
from restride.plan.nest import DESTINATION, SOURCE, Loop, Nest
from restride.plan.plan import Plan


class MisalignedIndexError(Exception):
    pass


class RecipeKey(Struct):
    kind: int
    element: Annotated[Element, Inline()]
    rank: int
    forms: Annotated[Array[IndexForm], Inline(2)]


class LaunchRecord(Struct):
    """One launch, followed by its kernel's words; or if `function` is 0, a member of a batch and its loops."""

    function: int
    word_count: int
    source: int
    destination: int
    # For a member of a batch, the number of its moves instead.
    blocks: int
    # Where the launch's part of the job's table begins, in bytes. For a member, its mover's position instead.
    table_start: int
    # The bytes of the job's table that the launch takes, or -1 if it takes their address.
    table_bytes: int
    words: Annotated[Array[int], Inline(0)]


def records_for(
    gpu: CudaDevice, available: Collection[KernelSpec] | None, key: RecipeKey, numbers: Iterator[int]
) -> list[int]:
    """A recipe's outputs: the address of a flag or 0, the number of `LaunchRecord`s, and then the records.

    The flag is `BadEntryReport.flag`. While it is set the job is declined, so that Python raises the pending error.
    `numbers` are a nest's three offsets, its loops, and `Job.numbers`.
    """
    offsets = next(numbers), next(numbers), next(numbers)
    if key.kind == UPLOAD:
        nbytes = next(numbers)
        return [0, 1, int(gpu.load(Upload())), 1, 0, offsets[DESTINATION], 1, 0, nbytes, nbytes]
    loops = [Loop(next(numbers), (next(numbers), next(numbers), next(numbers))) for _ in range(key.rank)]
    element, flag = key.element, 0
    conversion = conversions[element.conversion]
    plan = Plan(Nest(tuple(loops), offsets), element.source_size, element.destination_size, conversion)
    row_bytes = 2 * conversion.working_dtype.itemsize if conversion and conversion.affine else 0

    def own(launch: Launch, more_words: dict[str, int]) -> list[int]:
        table_bytes = -1 if conversion and conversion.table_on_device else launch.row_count * row_bytes
        launch = launch._replace(words=launch.words | more_words)
        return record_of(gpu, launch, launch.first_row * row_bytes, table_bytes)

    if key.kind == FILL:
        records = list(map(_as_record, batch.fill_members(plan)))
    elif key.kind == ITEMS:
        job, addresses = read_items(plan, key, numbers)
        flag, addresses["report"] = report_of(gpu).flag, report_of(gpu).on_device
        records = [own(launch, addresses) for launch in schedule_items(job)]
    # `preload` does not compile the batch's kernel.
    elif key.kind == MEMBER and available is None and not row_bytes and (member := batch.as_member(as_problem(plan))):
        records = [_as_record(member)]
    else:
        records = [own(launch, {}) for launch in make_schedule(plan, available=available)]
    return [flag, len(records), *(number for record in records for number in record)]


def record_of(gpu: CudaDevice, launch: Launch, table_start: int, table_bytes: int) -> list[int]:
    """The words of a `LaunchRecord`. This loads the kernel."""
    function = int(gpu.load(launch.kernel))
    words = [_signed(launch.words[name]) for name in generate(launch.kernel, gpu.target).words]
    return [function, len(words), launch.source, launch.destination, launch.blocks, table_start, table_bytes, *words]


def read_items(plan: Plan, key: RecipeKey, numbers: Iterator[int]) -> tuple[ItemCopies, dict[str, int]]:
    """The copies of a job of `ITEMS`, and the addresses of its indices.

    `numbers` are the count of items, whether any entry is ignored, and which. Then come, for each side, the address of
    its index, the stride of that, and an extent and a stride for each digit.
    """
    count, ignores, ignored = next(numbers), next(numbers), next(numbers)
    sides, addresses = [], {}
    for side, form in enumerate([key.forms[SOURCE], key.forms[DESTINATION]]):
        addresses[f"index{side}"], step = next(numbers), next(numbers)
        if form.entry_bytes and (addresses[f"index{side}"] | step) % form.entry_bytes:
            raise MisalignedIndexError
        digits = [Digit(next(numbers), next(numbers)) for _ in range(form.rank)]
        digits = [digit for digit in digits if digit.extent != 1] or [Digit(1, 0)]
        sides.append(Places(digits, form.entry_bytes, step, ignores, ignored))
    return ItemCopies(plan, count, sides, clears=bool(key.forms[DESTINATION].clears)), addresses


def _signed(word: int) -> int:
    """A recipe's constants are signed, and a 64-bit multiplier is not."""
    return word - (1 << 64) if type(word) is int and word >= 1 << 63 else word


def _as_record(member: batch.Member) -> list[int]:
    mover, nest = member
    words = [
        word
        for loop in nest.loops
        for word in (loop.source, loop.destination, loop.extent, multiplier_and_shift(loop.extent, 32)[0])
    ]
    return [0, len(words), *nest.offsets[:2], nest.size, batch.position_of(mover), 0, *words]
