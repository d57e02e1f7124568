"""How much memory PyTorch's caching allocator reserves, by the rules of c10/cuda/CUDACachingAllocator.cpp."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

_MIB = 1 << 20
_SMALL = _MIB  # the largest block of the small pool
_SMALL_SEGMENT = 2 * _MIB
_MEDIUM = 10 * _MIB  # blocks below it share a segment
_MEDIUM_SEGMENT = 20 * _MIB
_ROUNDING = 2 * _MIB
_SMALLEST = 512

_Pool = tuple[int, bool]  # a stream, and whether it is for small blocks


@dataclass(slots=True, eq=False)
class Block:
    """A part of a segment, with its neighbours there."""

    pool: _Pool
    address: int
    size: int
    is_free: bool = False
    before: Block | None = None
    after: Block | None = None


def _order(block: Block) -> tuple[int, int]:
    return block.size, block.address


class CachingAllocator:
    """Freed blocks serve only their own stream. Segments go back to the driver only when the GPU is full."""

    def __init__(self, capacity: float) -> None:
        self.peak_reserved = 0  # above the capacity, the real allocator would have failed
        self._capacity = capacity
        self._reserved = 0
        self._next_address = 0
        self._free: dict[_Pool, list[Block]] = defaultdict(list)

    def allocate(self, size: int, stream: int) -> Block:
        is_small = size <= _SMALL
        free = self._free[stream, is_small]
        best_fit = bisect_left(free, (size, 0), key=_order)
        block = free.pop(best_fit) if best_fit < len(free) else self._new_segment((stream, is_small), size)
        block.is_free = False

        left_over = block.size - size
        if left_over >= _SMALLEST if is_small else left_over > _SMALL:
            rest = Block(block.pool, block.address + size, left_over, is_free=True, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.after = rest
            block.size = size
            insort(free, rest, key=_order)
        return block

    def free(self, block: Block) -> None:
        free = self._free[block.pool]
        block.is_free = True
        if block.after and block.after.is_free:
            del free[bisect_left(free, _order(block.after), key=_order)]
            _absorb_next(block)
        if block.before and block.before.is_free:
            block = block.before
            del free[bisect_left(free, _order(block), key=_order)]
            _absorb_next(block)
        insort(free, block, key=_order)

    def _new_segment(self, pool: _Pool, size: int) -> Block:
        segment = _segment_for(size)
        if self._reserved + segment > self._capacity:
            self._release_unused_segments()
        self._reserved += segment
        self.peak_reserved = max(self.peak_reserved, self._reserved)
        self._next_address += segment
        return Block(pool, self._next_address - segment, segment)

    def _release_unused_segments(self) -> None:
        for free in self._free.values():
            self._reserved -= sum(block.size for block in free if not (block.before or block.after))
            free[:] = [block for block in free if block.before or block.after]


def _segment_for(size: int) -> int:
    if size <= _SMALL:
        return _SMALL_SEGMENT
    if size < _MEDIUM:
        return _MEDIUM_SEGMENT
    return -(-size // _ROUNDING) * _ROUNDING


def _absorb_next(block: Block) -> None:
    assert block.after
    block.size += block.after.size
    block.after = block.after.after
    if block.after:
        block.after.before = block
