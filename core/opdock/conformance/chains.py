"""Work whose result shows whether each of its launches ran once, and in order."""

import numpy as np

from opdock import ops
from opdock.conformance.trials import Trial, expect_equal
from opdock.kernels import Block, In, InOut, kernel
from opdock.operators.plan import Plan
from opdock.plugin import CoreType
from opdock.runtime.device import Device
from opdock.runtime.streams.stream import Stream
from opdock.runtime.tensors.tensor import Tensor

SIZE = 2**18
INTERPRETED_SIZE = 500


@kernel
def add_into(block: Block, y: InOut, x: In) -> None:
    for i in block.range(y.size):
        y[i] += x[i]


class Chain:
    """Two float32 tensors, each added to the other in turn, with a copy that the host keeps.

    It uses the backend's Add, or else a kernel, or else the fallback.
    """

    def __init__(self, trial: Trial, device: Device | None = None, size: int | None = None) -> None:
        self._dev = dev = device or trial.dev
        probe = dev.empty(1)
        self._uses_kernel = trial.compiles_kernels and ops.add.plan(probe, probe).core_type == CoreType.AI_CPU
        self.size = size or (
            INTERPRETED_SIZE if self._uses_kernel else min(SIZE, 3 * trial.options.max_elements)
        )
        self._wanted = [(np.arange(self.size) % period + 1).astype(np.float32) for period in (5, 7)]
        self._tensors = [dev.tensor(array) for array in self._wanted]
        self._plans: dict[tuple[Tensor, Tensor], Plan] = {}

    def queue(self, stream: Stream, steps: int) -> None:
        """Of a pair of launches each."""
        first, second = self._tensors
        for _ in range(steps):
            self._add(stream, first, second)
            self._add(stream, second, first)

    def count(self, steps: int) -> None:
        """Do on the host what `queue` does on the device."""
        first, second = self._wanted
        for _ in range(steps):
            first += second
            second += first

    def advance(self, stream: Stream, steps: int) -> None:
        self.queue(stream, steps)
        self.count(steps)

    def add_ones(self, stream: Stream, launches: int) -> None:
        ones = self._dev.tensor(np.ones(self.size, np.float32))
        for _ in range(launches):
            self._add(stream, self._tensors[0], ones)
        self._wanted[0] += launches

    def swap_by_copies(self, stream: Stream) -> None:
        (first, second), spare = self._tensors, self._dev.empty(self.size)
        for target, source in [(spare, first), (first, second), (second, spare)]:
            stream.copy(target, source)
        self._wanted.reverse()

    def move_on(self, stream: Stream) -> None:
        """Go on in a new tensor, and free the old one at once."""
        old, self._tensors[0] = self._tensors[0], self._dev.tensor(np.zeros(self.size, np.float32))
        self._add(stream, self._tensors[0], old)
        self.forget_plans()
        old.free()

    def forget_plans(self) -> None:
        self._plans.clear()

    def expect_result(self, what: str) -> None:
        for got, wanted in zip(
            [tensor.numpy() for tensor in self._tensors[::-1]], self._wanted[::-1], strict=True
        ):
            expect_equal(got, wanted, what)

    def _add(self, stream: Stream, y: Tensor, x: Tensor) -> None:
        if self._uses_kernel:
            self._dev.launch(add_into, y, x, block_dim=min(4, self._dev.info.max_block_dim), stream=stream)
            return
        if (y, x) not in self._plans:  # planned once, so that the host queues faster than the device runs
            self._plans[y, x] = ops.add.plan(y, x, out=y)
        self._plans[y, x].run(stream=stream)
