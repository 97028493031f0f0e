"""A copy engine that does nothing until it is waited for."""

import ctypes

from opdock import plugin


class LateEngine(plugin.sdma.Rings):
    def ring(self, channel: int, tail: int) -> None:
        self.doorbells[channel] = tail

    def wait(self, channel: int, left: int, timeout: float) -> None:
        ring, heads = self.rings[channel], self.table["sq_head"]
        while (int(self.doorbells[channel]) - (head := int(heads[channel]))) % len(ring) > left:
            ctypes.memmove(*ring[["target", "source", "length"]][head].item())
            heads[channel] = (head + 1) % len(ring)

    def close(self) -> None:
        """Nothing runs by itself."""
