"""The reference backend: it interprets kernels with checks, and runs operators by their formulas."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opdock import plugin
from opdock_cpu_ref import profiles
from opdock_cpu_ref.checker import Checker
from opdock_cpu_ref.cores import Cores
from opdock_cpu_ref.interpreter import Function
from opdock_cpu_ref.sdma import LateEngine


@dataclass
class _Device:
    info: plugin.DeviceInfo
    cores: Cores
    checker: Checker
    watches_nan: bool


class CpuRef(plugin.HostMemory, plugin.HostSdma):
    @plugin.hookimpl
    def opdock_describe(self) -> plugin.BackendInfo:
        return plugin.BackendInfo(
            api_version=1,
            summary="interprets kernels, with checks",
            devices=[profiles.device_info()] * plugin.MAX_DEVICES,
            kernel_forms=[plugin.PYTHON_FORM, plugin.FORMULA_FORM],
            language_parts=[*plugin.LanguagePart],
        )

    @plugin.hookimpl
    def opdock_open(self) -> _Device:
        info, checks = profiles.device_info(), plugin.requested_checks()
        return _Device(info, Cores(info.cores), Checker("leaks" in checks), "nan" in checks)

    @plugin.hookimpl
    def opdock_set_threads(self, device: _Device, threads: int) -> None:
        device.info, device.cores = replace(device.info, cores=threads), Cores(threads)

    @plugin.hookimpl
    def opdock_close(self, device: _Device) -> None:
        device.checker.close()

    @plugin.hookimpl
    def opdock_observer(self, device: _Device) -> plugin.Observer:
        return device.checker

    @plugin.hookimpl
    def opdock_load_kernel(
        self, device: _Device, kernel: plugin.KernelCode, dtypes: tuple[np.dtype[Any], ...]
    ) -> Callable[[plugin.Launch, Callable[[], bool]], None]:
        return partial(device.cores.run, Function(kernel, dtypes, device.info, device.watches_nan))

    @plugin.hookimpl
    def opdock_register_ops(self, registry: plugin.OpRegistry) -> None:
        registry.add_formulas()
        registry.prefer_channels_last()  # as the formulas of windows compute

    @plugin.hookimpl
    def opdock_sdma_open(self) -> plugin.sdma.Engine:
        return LateEngine()


backend = CpuRef()
