"""The fast backend: it compiles kernels to native code, and runs their blocks on its own threads."""

from dataclasses import dataclass, replace

from opdock import plugin
from opdock_numba_fast.requirements import require_llvmlite

require_llvmlite()

from opdock_numba_fast import abi, machine, queues, shmem, toolchain, tuned  # noqa: E402
from opdock_numba_fast.codegen.options import Options  # noqa: E402


@dataclass
class _Device:
    info: plugin.DeviceInfo
    scheduler: queues.NativeScheduler
    checks_bounds: bool


class NumbaFast(plugin.HostMemory, plugin.HostSdma):
    @plugin.hookimpl
    def opdock_describe(self) -> plugin.BackendInfo:
        return plugin.BackendInfo(
            api_version=1,
            summary="compiles kernels to native code",
            devices=[self._device_info()] * plugin.MAX_DEVICES,
            kernel_forms=[plugin.PYTHON_FORM],
            language_parts=[*plugin.LanguagePart],
        )

    @plugin.hookimpl
    def opdock_open(self) -> _Device:
        info = self._device_info()
        return _Device(info, queues.NativeScheduler(info.cores), "bounds" in plugin.requested_checks())

    @plugin.hookimpl
    def opdock_set_threads(self, device: _Device, threads: int) -> None:
        device.info, device.scheduler = replace(device.info, cores=threads), queues.NativeScheduler(threads)

    @plugin.hookimpl
    def opdock_close(self, device: _Device) -> None:
        device.scheduler.stop()

    @plugin.hookimpl
    def opdock_toolchain(self, device: _Device) -> plugin.Toolchain:
        options = Options(machine.processor(), device.info.vector_width, device.checks_bounds)
        return toolchain.NativeToolchain(options, device.info.cores, device.scheduler.start)

    @plugin.hookimpl
    def opdock_scheduler(self, device: _Device) -> plugin.Scheduler:
        return device.scheduler

    @plugin.hookimpl
    def opdock_register_ops(self, device: _Device, registry: plugin.OpRegistry) -> None:
        registry.add_library()
        registry.prefer_channels_last()
        for implementation in tuned.implementations(device.info.vector_width):
            registry.add(implementation)

    @plugin.hookimpl
    def opdock_sdma_open(self) -> plugin.sdma.Engine:
        return shmem.NativeEngine()

    @plugin.hookimpl
    def opdock_shmem_primitives(self) -> plugin.Primitives:
        return shmem.NativePrimitives()

    def _device_info(self) -> plugin.DeviceInfo:
        return plugin.DeviceInfo(
            name=machine.processor().name,
            memory_bytes=self.memory_bytes(),
            cores=plugin.host_thread_count(),
            vector_width=plugin.requested_vector_width() or plugin.native_vector_width(),
            local_memory_bytes=abi.LOCAL_MEMORY_BYTES,
            cache_bytes=machine.cache_bytes() or plugin.DeviceInfo.cache_bytes,
        )


backend = NumbaFast()
