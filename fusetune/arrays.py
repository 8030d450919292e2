"""Dense arrays: their types, their place in a kernel's signature, and comparing two of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint32": 4,
    "uint8": 1,
    "bool": 1,
}
GPU_ALIGNMENT_BYTES = 16  # the size of a GPU's widest load


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # imported late, since a bundle's host may not have it

    return np.dtype(ml_dtypes.bfloat16)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def evenly(count: int, most: int) -> int:
    """Return the least size that cuts `count` into as few parts as `most` does."""
    return ceil_div(count, ceil_div(count, most))


@dataclass(frozen=True)
class Argument:
    """One dense, row-major array of a kernel's signature."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Argument:
        return cls(fields["name"], tuple(fields["shape"]), fields["dtype"])

    def __str__(self) -> str:
        return f"{self.name}={self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


_CHUNK = 1 << 16  # elements compared at a time, so that the temporaries stay in cache


def held_dtype(dtype: str) -> np.dtype[Any]:
    """Return the numpy type that stores `dtype`. bfloat16 is stored as its bits, in uint16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def widen(array: Array, dtype: str) -> Array:
    """Convert a stored array to `dtype`, reading uint16 as the bits of bfloat16."""
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(dtype, copy=False)


def narrow(array: Array, dtype: str) -> Array:
    """Convert an array to the stored form of `dtype`, as `held_dtype` gives it."""
    if dtype != "bfloat16":
        return array.astype(dtype, copy=False)
    bits = array.astype(np.float32, copy=False).view(np.uint32)
    return ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)  # to nearest, ties to even


def mismatch(
    actual: Array, expected: Array, absolute: float, relative: float, name: str = "c"
) -> str | None:
    """Describe how `actual` differs from `expected`, or return None if it is within tolerance.

    Infinities and NaN must match exactly, and so must integers unless `absolute` is above 0.
    """
    flat, wanted = actual.reshape(-1), expected.reshape(-1)
    count, first = 0, 0
    for start in range(0, flat.size, _CHUNK):
        got, right = flat[start : start + _CHUNK], wanted[start : start + _CHUNK]
        if got.dtype.kind in "iub" and got.dtype != np.uint16 and not absolute:
            close = got == right.astype(np.int64).astype(got.dtype)  # int32 sums wrap round
        else:
            with np.errstate(invalid="ignore"):
                error = np.abs(widen(got, "float64") - right)
                close = error <= absolute + relative * abs(right)
            if not (finite := np.isfinite(right)).all():
                same = np.isclose(widen(got, "float64"), right, 0, 0, equal_nan=True)
                close = np.where(finite, close, same)
        if not close.all():
            first = first if count else start + int(np.argmin(close))
            count += close.size - int(close.sum())
    if not count:
        return None
    place = ", ".join(map(str, np.unravel_index(first, actual.shape)))
    got = widen(flat[first : first + 1], "float64")[0]
    digits = 7 if f"{got:.7g}" != f"{wanted[first]:.7g}" else 17
    return (
        f"{count} of {flat.size} outputs are wrong: "
        f"{name}[{place}] is {got:.{digits}g}, not {wanted[first]:.{digits}g}"
    )


class Bounds(NamedTuple):
    """The least and the most that each element of a flat array may be.

    An element whose bounds aren't finite may be anything.
    """

    least: Array
    most: Array

    def complaint(self, actual: Array) -> str | None:
        """Describe the elements that are out of bounds, or return None if there are none."""
        values = widen(actual.reshape(-1), "float64")
        is_bounded = np.isfinite(self.least) & np.isfinite(self.most)
        if actual.dtype == np.float16:  # which overflows where float32 doesn't
            is_bounded &= np.maximum(-self.least, self.most) < np.finfo(np.float16).max
        wrong = np.flatnonzero(is_bounded & ~((self.least <= values) & (values <= self.most)))
        if not len(wrong):
            return None
        at = wrong[0]
        return (
            f"{len(wrong)} of {len(values)} outputs are wrong: number {at} is {values[at]:.7g}, "
            f"not from {self.least[at]:.7g} to {self.most[at]:.7g}"
        )


EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
