"""What is exported, and what the exported functions answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from restride.export.ir import STATUS, TRUTH, Term, address_bits, constant
from restride.layout.expression import Size
from restride.plan.plan import Plan
from restride.plan.view import View

# The most bytes that an input may span and a result may hold, on every target.
LIMIT = (1 << 31) - 1
# The bytes of the word in which code without vectors moves and rearranges elements, on every target.
WORD32 = 4


class Status(IntEnum):
    OK = 0
    ERROR_LAYOUT = 1
    ERROR_INDEX = 2
    ERROR_OVERFLOW = 3
    ERROR_NULL = 4
    ERROR_ALIGNMENT = 5
    ERROR_OVERLAP = 6

    @property
    def term(self) -> Term:
        return Term("status", STATUS, (), self)


@dataclass(frozen=True)
class ExportJob:
    """`shape` and `strides`, in elements, are what the input must fit. Their symbols are shape<dim> and stride<dim>."""

    summary: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: np.dtype
    result_dtype: np.dtype
    view: View
    plan: Plan
    # The values, by dim, that dynamic strides have in an array without gaps, and a plan that holds only for those.
    usual_strides: Mapping[int, int]
    usual_plan: Plan
    # Rows of a scale and a bias.
    coefficients: np.ndarray | None
    alignment: int


class Machine(NamedTuple):
    """What the target can do. For C, `any_alignment` is None: the preprocessor finds it, the byte order and vectors."""

    vector_bytes: int = 0
    any_alignment: bool | None = None

    def aligned(self, nbytes: int, *terms: Term) -> Term:
        """Whether words of `nbytes` can be moved at these pointers, and after these strides."""
        terms = tuple(term for term in terms if term.value is None or term.value % nbytes)
        if nbytes == 1 or self.any_alignment or not terms:
            return constant(1, TRUTH)
        return Term("aligned", TRUTH, (address_bits(terms),), nbytes)

    @property
    def is_c(self) -> bool:
        return self.any_alignment is None

    @property
    def little_endian(self) -> Term:
        return Term("macro", TRUTH, (), "RESTRIDE_LITTLE_ENDIAN") if self.is_c else constant(1, TRUTH)
