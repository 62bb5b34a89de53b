"""Kernels for runs of bytes that follow one another on both sides, whose length is known only at run time."""

from restride.export.blocks import Place
from restride.export.terms import (
    NOTHING,
    Term,
    constant,
)
from restride.export.walks import Walks


def _memcpy(destination: Term, source: Term, nbytes: Term) -> Term:
    return Term("call", NOTHING, (destination, source, nbytes), "memcpy")


class RunKernels(Walks):
    def short_runs(self, least: int, nbytes: Term, width: Term) -> None:
        """For runs of `least` bytes or more, and fewer than twice that. The tiles are `width` runs wide."""
        program = self._program

        def write(place: Place, loops: Term, count: Term, nbytes: Term, width: Term) -> None:
            with (
                self._rows_of_tiles(place, loops, count, width) as (start, along, column, right),
                program.loop(column, right),
            ):
                here = start.moved(column, along).named(program)
                for offset in (constant(0), nbytes - least)[:least]:
                    program.run(_memcpy(here.destination + offset, here.source + offset, constant(least)))

        purpose = f"Moves runs of {least} to {2 * least - 1} bytes, as a head and a tail that may overlap."
        self._call(f"_runs_from_{least}", purpose, write, {"bytes": nbytes, "width": width})

    def long_runs(self, nbytes: Term) -> None:
        program = self._program

        def write(place: Place, loops: Term, count: Term, nbytes: Term) -> None:
            (columns, along), _ = self._plane(loops)
            with self._each(place, loops, count, 1), program.loop("column", columns) as column:
                here = place.moved(column, along)
                program.run(_memcpy(here.destination, here.source, nbytes))

        self._call("_long_runs", "Leaves long runs to the C library, which knows the core.", write, {"bytes": nbytes})
