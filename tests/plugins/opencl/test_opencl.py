"""The OpenCL backend on PoCL, and with a GPU's many work-items on a newer PoCL and under Oclgrind."""

import os
import re
import shutil
import signal
import threading

import numpy as np
import pyopencl
import pytest
from hypothesis import settings

import opdock as od
import opdock_opencl
import support
from opdock import conformance
from support import kernels, simulated_opencl

# These need Debian's pocl-opencl-icd and oclgrind, and conda-forge's pocl-cpu in POCL_PREFIX.
# They fail without.
needs_driver = pytest.mark.extras
OCLGRIND = "/usr/lib/oclgrind/liboclgrind-rt-icd.so"

test_conformance = needs_driver(
    conformance.suite("opencl", dtypes=["float32"], examples=8, max_elements=20_000)
)


def test_it_imports_only_what_a_third_party_may():
    sources = "".join(path.read_text() for path in support.ROOT.glob("plugins/opencl/*/*.py"))
    assert set(re.findall(r"^(?:from|import) opdock\b.*", sources, re.MULTILINE)) == {
        "from opdock import plugin",
        "from opdock import kernels, plugin",
        "from opdock.kernels import emit",
    }


def test_with_no_driver_it_says_how_to_get_one(tmp_path):
    done = support.python("-m", "opdock", "run", OPDOCK_BACKEND="opencl", OCL_ICD_VENDORS=tmp_path)
    assert done.returncode != 0
    assert "apt install pocl-opencl-icd" in " ".join(done.stderr.split())


@needs_driver
def test_the_number_of_work_items_is_checked(monkeypatch):
    monkeypatch.setenv("OPDOCK_OPENCL_WORK_ITEMS", "3")
    with pytest.raises(od.Error, match=r"OPDOCK_OPENCL_WORK_ITEMS is '3'; choose from \[1, 2, 4"):
        od.open("opencl")


@needs_driver
def test_a_failure_names_its_line_and_later_launches_do_nothing():
    with od.open("opencl") as dev:
        stream, later = dev.stream(), dev.tensor([0])
        x = dev.tensor([1, 2, -3, 4], np.float32)
        dev.launch(kernels.positive_copy, x, dev.empty(4), block_dim=4, stream=stream)
        dev.launch(kernels.fill, later, 7, stream=stream)
        place = re.escape(support.line_with(kernels.positive_copy._function, "assert"))
        with pytest.raises(od.LaunchError, match=rf"not positive\n  in block 2, at {place}"):
            stream.synchronize()
        later._lease().set_damage(())
        assert later.numpy().tolist() == [0]


@od.kernel
def read_slowly(block: od.Block, x: od.In, y: od.Out, turns: int) -> None:
    growing = 1.0
    for _ in range(turns):
        growing = growing * 1.0000000001
    y[0] = x[int(growing) % 2]


@needs_driver
def test_an_interrupted_stream_drops_the_copy_behind_its_wait():
    with od.open("opencl") as dev:
        reading, writing, x, seen = dev.stream(), dev.stream(), dev.tensor([7, 7]), dev.tensor([0])
        writing.copy(dev.tensor([0, 0]), x)  # so that the copy is compiled beforehand
        dev.launch(read_slowly, x, seen, 1, stream=writing)
        dev.synchronize()
        dev.launch(read_slowly, x, seen, 10**9, stream=reading)
        writing.wait(reading.record())
        writing.copy(x, dev.tensor([-1, -1]))
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012 - on a busy machine it may come before the wait
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            writing.synchronize()
        reading.synchronize()
        assert seen.numpy().tolist() == [7]


@needs_driver
def test_a_lost_device_fails_its_work_and_hangs_nothing(monkeypatch):
    def lost(*arguments, **options):
        raise pyopencl.RuntimeError("OUT_OF_RESOURCES")

    class LostEvent:
        wait = lost

    with od.open("opencl") as dev:
        y = dev.tensor([0])
        with monkeypatch.context() as patch:
            patch.setattr(pyopencl, "enqueue_copy", lambda *arguments, **options: LostEvent())
            dev.launch(kernels.fill, y, 1)
            with pytest.raises(od.LaunchError, match="the driver reported OUT_OF_RESOURCES"):
                dev.synchronize()


@needs_driver
def test_a_forked_child_is_told_to_spawn():
    program = """
import os, opdock as od
od.open("opencl").close()
if not os.fork():
    try: od.open("opencl")
    except od.BackendError as error: print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert 'get_context("spawn")' in support.output_of("-c", program)


@needs_driver
def test_one_buffer_above_the_drivers_limit_is_refused_by_name():
    with od.open("opencl") as dev:
        most = opdock_opencl.find_hardware()[0].device.max_mem_alloc_size
        with pytest.raises(od.UnsupportedError, match=f"allows one buffer {most:,}"):
            dev.empty(most + 1, np.uint8)


@needs_driver
def test_random_kernels_give_the_interpreters_bits_when_the_driver_optimises(monkeypatch):
    with od.open("opencl") as dev:
        monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", str(dev.info.vector_width))
        simulated_opencl.run_random_kernels(dev, settings().max_examples // 2)


@od.kernel
def round_large_constants(block: od.Block, y: od.Out) -> None:
    y[0], y[1] = od.lang.round(block.splat(2.0**100))[0], round(block.splat(2.0**100)[0]) // 2**60


@needs_driver
def test_large_constants_are_rounded():
    with od.open("opencl") as dev:
        dev.launch(round_large_constants, y := dev.empty(2, np.float64))
        assert y.numpy().tolist() == [2.0**100, 7]


@needs_driver
def test_the_kit_with_the_work_items_of_a_gpu(tmp_path):
    """Debian 12's PoCL takes minutes over a kernel with many barriers."""
    prefix = os.environ["POCL_PREFIX"]
    operators = "Add", "Gelu", "MatMul", "Conv2D", "Softmax", "LayerNorm", "Attention", "Gather", "Transpose"
    checks = "launch", "language", "failures", *(f"operators/{name}" for name in operators)
    printed = support.output_of(
        *("-m", "opdock", "conform", "--dtype=float32", "--examples=5", "--max-elements=5000"),
        *(f"--only={name}" for name in checks),
        OPDOCK_BACKEND="opencl",
        OPDOCK_OPENCL_WORK_ITEMS=32,
        OCL_ICD_VENDORS=f"{prefix}/etc/OpenCL/vendors",
        POCL_WORK_GROUP_METHOD="cbs",
    )
    assert "opencl conforms" in printed


def under_oclgrind(folder, *arguments):
    """Return what Oclgrind reports of a job, on work-groups of 4 with 16 lanes."""
    assert shutil.which("oclgrind")
    (folder / "oclgrind.icd").write_text(OCLGRIND)
    done = support.python(
        *("-m", "support.simulated_opencl", *arguments),
        OCL_ICD_VENDORS=folder,
        # It does not know an intrinsic that LLVM leaves behind when it inlines a call.
        OCLGRIND_BUILD_OPTIONS="-cl-opt-disable -Dalways_inline=",
        OCLGRIND_DATA_RACES=1,
        OCLGRIND_UNIFORM_WRITES=1,
        OPDOCK_OPENCL_WORK_ITEMS=4,
        OPDOCK_VECTOR_WIDTH=16,
        OPDOCK_CACHE_DIR=folder,
    )
    assert done.stdout.startswith("Oclgrind"), done.stderr
    return done.returncode, done.stderr


@needs_driver
def test_oclgrind_finds_no_race_in_the_library(tmp_path):
    assert under_oclgrind(tmp_path, "library") == (0, "")


@needs_driver
def test_oclgrind_finds_no_race_in_random_kernels_and_they_give_the_interpreters_bits(tmp_path):
    assert under_oclgrind(tmp_path, "random", settings().max_examples) == (0, "")


@needs_driver
def test_oclgrind_finds_races_once_the_barriers_are_gone(tmp_path):
    assert "data race" in under_oclgrind(tmp_path, "without barriers")[1]
