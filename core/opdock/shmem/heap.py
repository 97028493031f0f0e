"""This PE's symmetric allocations, and the way from an array to its offset."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opdock.plugin import OutOfMemoryError, ParameterKind, Status
from opdock.runtime.context import Context
from opdock.runtime.memory.leases import Allocation, Chunk, Lease, Region
from opdock.shmem.allocator import Allocator
from opdock.shmem.checks import Array, refuse_array
from opdock.shmem.errors import NotAllocatedError
from opdock.shmem.segments import HEAP


class Block:
    """One allocation. `root` holds its bytes, and NumPy makes it the base of every view."""

    def __init__(self, root: Array, offset: int) -> None:
        self.root = root
        self.offset = offset
        self._allocations: weakref.WeakKeyDictionary[Context, Allocation] = weakref.WeakKeyDictionary()
        self._leases: weakref.WeakKeyDictionary[Context, Lease] = weakref.WeakKeyDictionary()

    def allocation_on(self, context: Context) -> Allocation:
        """Return the block as a device's memory, or as host memory if its kernels cannot use it."""
        if context not in self._allocations or not self._allocations[context].lease:
            memory = context.call("opdock_wrap", data=self.root.data)
            chunk = Chunk(self.root if memory is None else memory, self.root.size, on_host=memory is None)
            self._leases[context] = lease = Lease(chunk)
            self._allocations[context] = context.adopt(lease, chunk.nbytes)
            # Other PEs may write it unseen, so to a checker it always holds values.
            context.host_write(Region(lease, 0, chunk.nbytes, ParameterKind.OUT, 1), None, lambda: None)
        return self._allocations[context]

    def finish_work(self) -> None:
        for context, lease in list(self._leases.items()):
            for timeline in context.timelines():
                timeline.wait(timeline.last_holder(lease))

    def invalidate_tensors(self) -> None:
        for allocation in self._allocations.values():
            allocation.free()


class Heap:
    def __init__(self, segment: Array, address: Callable[[Array], int]) -> None:
        self.nbytes = segment.size - HEAP
        self._memory = segment.data
        self._address = address
        self._base = address(segment)
        self._allocator = Allocator(HEAP, segment.size)
        self.blocks: dict[int, Block] = {}  # by the id of the root
        self._freed: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def take(self, nbytes: int, alignment: int) -> Block:
        if (offset := self._allocator.take(nbytes, alignment)) is None:
            raise OutOfMemoryError(
                f"the symmetric heap has no room for {nbytes:,} bytes: its largest free part is "
                f"{self._allocator.largest:,} of {self.nbytes:,}; "
                "free some arrays, or raise SHMEM_SYMMETRIC_SIZE",
                code=Status.SHMEM_OUT_OF_MEMORY,
            )
        block = Block(np.frombuffer(self._memory[offset : offset + nbytes], np.uint8), offset)
        self.blocks[id(block.root)] = block
        return block

    def give_back(self, block: Block) -> None:
        block.invalidate_tensors()
        del self.blocks[id(block.root)]
        self._freed[id(block.root)] = block.root
        self._allocator.give_back(block.offset, block.root.size)

    def offset_of(self, name: str, array: Any) -> int:
        """Return the offset of a contiguous symmetric array in the segment."""
        if not isinstance(array, np.ndarray) or not array.flags.forc:
            refuse_array(name, array)
        if id(array.base) not in self.blocks:
            self.block_of(name, array)
        return self._address(array) - self._base

    def block_of(self, name: str, array: Array) -> Block:
        if block := self.find(array):
            return block
        if any(id(owner) in self._freed for owner in _owners(array)):
            raise NotAllocatedError(
                f"the {name} has been freed; free a symmetric array once, after its last use"
            )
        raise NotAllocatedError(
            f"the {name} is not symmetric; make it with shmem.zeros, shmem.array or the like, on every PE"
        )

    def find(self, array: Array) -> Block | None:
        for owner in _owners(array):
            if id(owner) in self._freed:
                return None
            if block := self.blocks.get(id(owner)):
                return block if self._holds(block, array) else None
        if not 0 <= self._address(array) - self._base - HEAP < self.nbytes:
            return None
        return next((block for block in list(self.blocks.values()) if self._holds(block, array)), None)

    def _holds(self, block: Block, array: Array) -> bool:
        if array.base is block.root:
            return True
        low, high = byte_bounds(array)
        return block.offset <= low - self._base and high - self._base <= block.offset + block.root.size


def _owners(array: object) -> list[object]:
    owners = []
    while array is not None:
        owners.append(array)
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return owners
