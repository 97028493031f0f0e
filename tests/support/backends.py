"""Backends that keep the contract honest."""

import itertools
import math
import os
import threading
from collections import deque

import numpy as np
import pytest

import opdock as od
import opdock_cpu_ref
import opdock_numba_fast
from opdock import plugin
from opdock.library import catalogue
from opdock.library.access import DIRECT

OPAQUE_MEMORY_BYTES = 2**28


class OpaqueDevice:
    """Memory is a number with no address, and starts out as garbage. Nothing runs until a wait."""

    def __init__(self):
        self.arrays = {}
        self.configs = deque(maxlen=10)
        self.interpreter = opdock_cpu_ref.backend.opdock_open()
        self.numbers = itertools.count(1)

    def prepare(self, launches):
        return list(launches)

    def create_queue(self):
        return LazyQueue(self)

    def run(self, launch):
        buffers = tuple(buffer._replace(memory=self.arrays[buffer.memory]) for buffer in launch.buffers)
        self.configs.append(launch.config)
        launch.function(launch._replace(buffers=buffers), lambda: False)


class LazyQueue:
    def __init__(self, device):
        self.device = device
        self.batches = []
        self.finished = 0
        self.fault = None
        self.closed = False
        self.running = threading.Lock()

    def submit(self, batch):
        assert len(self.batches) - self.finished < plugin.QUEUE_DEPTH
        self.batches.append(batch)

    def wait(self, count, timeout):
        if timeout:
            with self.running:
                while self.finished < count and not self.fault and not self.closed:
                    self.run_next()
        return self.fault or self.finished

    def run_next(self):
        for number, launch in enumerate(self.batches[self.finished]):
            try:
                self.device.run(launch)
            except Exception as error:
                self.fault = plugin.Fault(self.finished, number, error)
                return
        self.batches[self.finished] = None
        self.finished += 1

    def close(self):
        with self.running:
            self.closed = True


class Opaque:
    info = plugin.DeviceInfo(
        name="opaque",
        memory_bytes=OPAQUE_MEMORY_BYTES,
        cores=3,
        vector_width=plugin.requested_vector_width() or plugin.native_vector_width(),
    )

    def __init__(self):
        self.last_opened = None

    @plugin.hookimpl
    def opdock_describe(self):
        return plugin.BackendInfo(
            api_version=1,
            devices=[self.info] * 2,
            kernel_forms=[plugin.PYTHON_FORM],
            language_parts=[*plugin.LanguagePart],
        )

    @plugin.hookimpl
    def opdock_open(self):
        self.last_opened = OpaqueDevice()
        return self.last_opened

    @plugin.hookimpl
    def opdock_alloc(self, device, nbytes):
        number = next(device.numbers)
        device.arrays[number] = np.full(nbytes, 0xFF, np.uint8)
        return number

    @plugin.hookimpl
    def opdock_free(self, device, memory):
        del device.arrays[memory]

    @plugin.hookimpl
    def opdock_write(self, device, memory, offset, data):
        device.arrays[memory][offset : offset + len(data)] = data

    @plugin.hookimpl
    def opdock_read(self, device, memory, offset, out):
        out[:] = device.arrays[memory][offset : offset + len(out)].tobytes()

    @plugin.hookimpl
    def opdock_load_kernel(self, device, kernel, dtypes):
        return opdock_cpu_ref.backend.opdock_load_kernel(device.interpreter, kernel, dtypes)

    @plugin.hookimpl
    def opdock_scheduler(self, device):
        return device


class Bare(plugin.HostMemory):
    """The least that a backend can be: it has no kernels, so every operator falls back."""

    @plugin.hookimpl
    def opdock_describe(self):
        return plugin.BackendInfo(api_version=1, devices=[plugin.DeviceInfo(name="bare", memory_bytes=2**30)])


class BareChannelsLast(Bare):
    @plugin.hookimpl
    def opdock_register_ops(self, registry):
        registry.prefer_channels_last()


class CheckedLibrary(opdock_cpu_ref.CpuRef):
    """The portable library, interpreted under the checker."""

    @plugin.hookimpl
    def opdock_register_ops(self, registry):
        registry.add_library()


class CheckedTuned(opdock_cpu_ref.CpuRef):
    """The tuned kernels of numba_fast, interpreted under the checker."""

    @plugin.hookimpl
    def opdock_register_ops(self, device, registry):
        registry.add_library()
        registry.prefer_channels_last()
        for implementation in opdock_numba_fast.tuned.implementations(device.info.vector_width):
            registry.add(implementation)


SMALL_CONSTANTS = {
    "opdock.library": {
        "access.MAX_USEFUL_CACHE": 256, "attention.RUN": 2, "channel_norms.LRN_STRIP": 4,
        "elementwise.broadcasting.CYCLES_PER_BLOCK": 1, "elementwise.broadcasting.LEAST_CYCLE": 4,
        "gemm.MAX_DEPTH": 5, "launches.ELEMENTS_PER_BLOCK": 16, "launches.MOVES_PER_ELEMENT": 1,
        "elementwise.broadcasting.LONG_ROW_VECTORS": 1, "nonzero.RUN": 3,
        "scatter.COLUMNS_PER_BLOCK": 16, "sums.RUN": 2,
    },
    "opdock_numba_fast.tuned": {
        "attention.KEY_RUN": 6, "attention.MAX_DEPTH": 16, "carries.PASSES_PER_CARRY": 2,
        "copies.STRIP_LENGTH": 16, "depthwise.BAND_BYTES": 256, "depthwise.LINE_PART": 16, "folds.FAR": 12,
        "folds.RUN": 2, "gemm.MAX_ROWS": 12, "plane_bands.BAND_PIXELS": 24, "tiles.MAX_DEPTH": 7,
        "products.MULTIPLIES_PER_STAGED": 2, "products.MULTIPLIES_PER_TRANSPOSED": 2,
        "reductions.LEAST_STRIP": 8, "int8_gemm.MAX_ROWS": 24, "int8_gemm.STRIP_ROWS": 12,
        "nbits_gemm.MAX_ROWS": 8, "nbits_gemm.STRIP_DEPTH": 16,
        "plain_products.ROW_STRIP": 16, "pooling.RUN": 2, "reductions.RUN": 2, "reductions.SHORT_ROW": 5,
        "reductions.SMALL_MATRIX": 64, "reductions.STRIP": 16, "softmax.COLUMN_RUN": 3,
        "softmax.KEPT_WEIGHTS": 16, "softmax.SHORT_ROW": 5, "winograd.LEAST_CHANNELS": 1,
        "winograd.LEAST_TILES": 1, "winograd.MAX_CHANNELS": 2,
    },
}  # fmt: skip
"""The interpreter is slow, so small tensors must reach every path."""


def shrink_constants(monkeypatch):
    for package, constants in SMALL_CONSTANTS.items():
        for name, value in constants.items():
            monkeypatch.setattr(f"{package}.{name}", value)


class SigmoidOnly(opdock_cpu_ref.CpuRef):
    @plugin.hookimpl
    def opdock_register_ops(self, device, registry):
        for implementation in catalogue.implementations(DIRECT):
            if implementation.op_type == "Sigmoid":
                registry.add(implementation)


class SmallLibrary(CheckedLibrary):
    """Only for a process of its own."""

    @plugin.hookimpl
    def opdock_register_ops(self, registry):
        shrink_constants(pytest.MonkeyPatch())
        super().opdock_register_ops(registry)


class SmallTuned(CheckedTuned):
    """Only for a process of its own."""

    @plugin.hookimpl
    def opdock_register_ops(self, device, registry):
        shrink_constants(pytest.MonkeyPatch())
        super().opdock_register_ops(device, registry)


class Watched(opdock_numba_fast.NumbaFast):
    """numba_fast, with a log of the symbols that it loads and unloads."""

    def __init__(self):
        self.log = []
        self.refused = ""

    @plugin.hookimpl
    def opdock_toolchain(self, device):
        toolchain = super().opdock_toolchain(device)
        load = toolchain.load

        def watched_load(image, symbols, magic, metadata):
            if symbols[0] == self.refused:
                raise RuntimeError("no room for code")
            module = load(image, symbols, magic, metadata)
            self.log.append(("load", symbols[0], magic, metadata))
            unload = module.unload
            module.unload = lambda: (self.log.append(("unload", symbols[0])), unload())
            return module

        toolchain.load = watched_load
        return toolchain


class Scripted(plugin.HostMemory):
    """Its own language is a Python function on the bytes of the buffers. It cannot run `@od.kernel`."""

    @plugin.hookimpl
    def opdock_describe(self):
        device = plugin.DeviceInfo(name="scripted", memory_bytes=2**30)
        return plugin.BackendInfo(api_version=1, devices=[device], kernel_forms=["script"])

    @plugin.hookimpl
    def opdock_load_kernel(self, kernel):
        script = kernel.body
        return lambda launch, _: script(*(b.memory[b.offset : b.offset + b.nbytes] for b in launch.buffers))


@od.kernel
def high_sigmoid(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = 1.01 / (1.0 + math.exp(-x[i]))


@od.kernel
def one_more(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = x[0] + 1


@od.kernel
def past_the_end(block: od.Block, x: od.In, y: od.Out) -> None:
    y[0] = x[x.size]


PLANTED = {
    "Sigmoid": ("Sigmoid", high_sigmoid, {}),
    "Abs": ("Abs", one_more, {}),
    "fused": ("MatMul", one_more, {"activation": "relu"}),
    "raises": ("Tanh", past_the_end, {}),
}


class Planted(opdock_cpu_ref.CpuRef):
    """One operator is wrong: the one that PLANTED_FAULT names."""

    @plugin.hookimpl
    def opdock_register_ops(self, device, registry):
        def tile(call):
            return [od.Tiling(block_dim=1, args=(call.inputs[0], call.outputs[0]))]

        op_type, kernel, attrs = PLANTED[os.environ.get("PLANTED_FAULT", "Sigmoid")]
        registry.add(plugin.Implementation(op_type=op_type, kernels={0: kernel}, tiling=tile, attrs=attrs))


opaque, bare, checked_tuned, watched, scripted = Opaque(), Bare(), CheckedTuned(), Watched(), Scripted()
small_tuned, planted, bare_nhwc = SmallTuned(), Planted(), BareChannelsLast()
sigmoid_only = SigmoidOnly()
checked_library, small_library = CheckedLibrary(), SmallLibrary()
