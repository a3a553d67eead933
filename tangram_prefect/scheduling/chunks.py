"""A node's GPUs as aligned chunks of 1, 2, 4 and 8. A set of them is a bit mask of positions.

Chunks split and merge by themselves: two free halves are, as a mask, one free whole.
"""

from collections.abc import Iterator
from functools import lru_cache

SIZES = (1, 2, 4, 8)


def positions(chunk: int) -> list[int]:
    return [index for index in range(chunk.bit_length()) if chunk >> index & 1]


def free_chunks(free: int, width: int) -> Iterator[int]:
    """Each free run of `width` devices that starts where a chunk large enough for it would."""
    for start in range(0, free.bit_length(), 1 << (width - 1).bit_length()):
        if free & (chunk := ((1 << width) - 1) << start) == chunk:
            yield chunk


@lru_cache(maxsize=4096)
def whole_chunks(free: int) -> tuple[int, ...]:
    """The largest chunks that make up a set."""
    found = []
    for size in reversed(SIZES):
        for chunk in list(free_chunks(free, size)):
            found.append(chunk)
            free ^= chunk
    return tuple(found)


def size_split_by(chunk: int, free: int) -> int:
    """The size of the free chunk that taking this one would break up."""
    return max(whole.bit_count() for whole in whole_chunks(free) if whole & chunk)


def shape(free: int) -> tuple[int, ...]:
    """The sizes of the free chunks, which decide what else can be placed."""
    return tuple(whole.bit_count() for whole in whole_chunks(free))
