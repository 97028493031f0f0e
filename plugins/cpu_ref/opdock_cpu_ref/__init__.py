"""The reference backend: it interprets kernels with checks, and runs operators by their formulas."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opdock import plugin
from opdock_cpu_ref import interpreter
from opdock_cpu_ref.cores import Cores


@dataclass
class _Device:
    info: plugin.DeviceInfo
    cores: Cores


class CpuRef(plugin.HostMemory):
    @plugin.hookimpl
    def opdock_describe(self) -> plugin.BackendInfo:
        return plugin.BackendInfo(
            api_version=1,
            summary="interprets kernels, with checks",
            devices=[self._device_info()] * plugin.MAX_DEVICES,
            kernel_forms=[plugin.PYTHON_FORM, plugin.FORMULA_FORM],
        )

    @plugin.hookimpl
    def opdock_open(self) -> _Device:
        info = self._device_info()
        return _Device(info, Cores(info.cores))

    def _device_info(self) -> plugin.DeviceInfo:
        width = plugin.requested_vector_width() or 8
        # Blocks mostly run one by one, but a tiling that splits by cores should still be put to the test.
        return plugin.DeviceInfo(
            name="interpreter", memory_bytes=self.memory_bytes(), cores=4, vector_width=width
        )

    @plugin.hookimpl
    def opdock_load_kernel(
        self, device: _Device, kernel: plugin.KernelCode, dtypes: tuple[np.dtype[Any], ...]
    ) -> Callable[[plugin.Launch, Callable[[], bool]], None]:
        return partial(device.cores.run, interpreter.load(kernel, dtypes, device.info.vector_width))

    @plugin.hookimpl
    def opdock_register_ops(self, registry: plugin.OpRegistry) -> None:
        registry.add_formulas()


backend = CpuRef()
