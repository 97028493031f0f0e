"""The OpenCL backend on PoCL, and with a GPU's many work-items on a newer PoCL and under Oclgrind."""

import os
import re
import shutil

import numpy as np
import pytest
from hypothesis import settings

import opdock as od
import support
from opdock import conformance
from support import kernels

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
        OCLGRIND_BUILD_OPTIONS="-cl-opt-disable -Dalways_inline= -w",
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
