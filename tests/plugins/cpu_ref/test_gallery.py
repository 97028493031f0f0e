import re
import runpy

import pytest

import opdock as od
import support

GALLERY = support.ROOT / "examples/gallery"
# What each faulty program must be told, and what its twin gives.
WANTED = {
    "aliased_arguments": (r"race between blocks 0 and 1 on y\[2\], .* memory as x\[1\]", [2, 3, 4, 5]),
    "block_waits_for_a_later_one": (r"loop can never end.*schedule_mode='batch'", [2]),
    "blocks_write_one_element": (r"write-write race between blocks 0 and 1 on y\[0\]", [10]),
    "buffer_reused_too_soon": (r"race between stream 2 and stream 1.*a copy.*writes y\[0\]", [1, 2]),
    "double_free": ("double free", [1, 2]),
    "event_recorded_too_early": ("write-write race between stream 1 and the default stream", [2, 2]),
    "first_nan": (r"first NaN, in y\[0\]", [0, 1, 1]),
    "histogram_without_atomics": (r"race between blocks 0 and 1 on counts\[2\]", [1, 1, 2]),
    "host_writes_too_soon": (r"race between .*the host.*exported", [1, 2]),
    "integer_overflow": (r"\d+ \* 1000003 overflows int64", [205]),
    "misaligned_vector": (r"misaligned vector read of x\[1\].*32 bytes", [1, 2, 3]),
    "missing_event": (r"race between the default stream and stream 1.*kernel fill.*reads x\[0\]", [7, 7]),
    "negative_index": (r"out-of-bounds read of x\[-1\]", [3, 0, 1, 2]),
    "no_atomic_clean": (r"atomic_add to uninitialised y\[0\].*atomic_clean", [10]),
    "operator_reads_fresh_memory": ("Relu failed: read of uninitialised element 0 of input 0", [0, 0, 0]),
    "operator_skips_elements": (r"left 1 of the 3 elements of output 0 unwritten, from \[1\]", [1, 0, 3]),
    "overwritten_input": (r"read of x\[1\], which this launch has overwritten as y\[1\]", [4, 3, 2, 1]),
    "race_in_a_graph": ("race between branch 1 of a graph and the default stream", [2, 2]),
    "read_past_the_end": (r"out-of-bounds read of x\[4\]", [1, 1, 1, 0]),
    "reads_another_blocks_result": (r"read-write race between blocks 0 and 1 on y\[1\]", [0, 1, 3, 6]),
    "shift_too_far": ("a shift of 5 by 64", [5, 0, 0]),
    "short_workspace": ("the workspace has 3 bytes", [1, 2, 3]),
    "stale_workspace": (r"uninitialised carry\[0\].*workspace", [1, 3, 6]),
    "streams_wait_for_each_other": ("can never end: each signal is queued behind another wait", [1]),
    "too_many_blocks": ("at most 65535 blocks", [1, 1]),
    "too_much_local_memory": ("block.local asks for 160000 bytes", [0, 1, 2, 3, 4, 5, 6]),
    "unassigned_variable": ("undefined value.*'last'", [0, 1, 2]),
    "uninitialised_local": (r"uninitialised counts\[0\].*block.local", [3, 2]),
    "unwritten_tail": ("uninitialised element 4 .*last written by kernel faulty_kernel", [0, 1, 2, 3, 4]),
    "use_after_free": ("use after free", [3, 3]),
    "vector_tail": (r"out-of-bounds vector read of x\[\d+\], the last of \d+ lanes", [0, 2, 4]),
    "write_to_input": (r"write_to_input.py:11: this writes to .* declared od.In", [1, 4, 9, 16]),
}  # fmt: skip


def result_of(program, backend):
    with od.open(backend) as dev:
        tensor = program(dev)
        dev.synchronize()
        return tensor.numpy().tolist()


@pytest.fixture(params=WANTED)
def entry(request, monkeypatch):
    names = runpy.run_path(str(GALLERY / f"{request.param}.py"))
    for variable, value in names.get("ENVIRONMENT", {}).items():
        monkeypatch.setenv(variable, value)
    return names, *WANTED[request.param]


@pytest.mark.parametrize("switch_seconds", [pytest.param(5e-3, marks=pytest.mark.slow), 1e-6])
def test_each_fault_is_found_on_every_run_and_no_twin_is_accused(entry, switch_threads_every, switch_seconds):
    names, finding, result = entry
    switch_threads_every(switch_seconds)
    for _ in range(3):
        with pytest.raises(
            od.CompileError if "declared od.In" in finding else od.CheckError,
            match=re.compile(finding, re.DOTALL),
        ):
            result_of(names["faulty"], "cpu_ref")
        assert result_of(names["mended"], "cpu_ref") == result


@pytest.mark.slow
def test_the_twins_give_the_same_when_compiled(entry):
    names, _, result = entry
    assert result_of(names["mended"], "numba_fast") == result


def test_the_gallery_prints_them_all():
    printed = support.output_of(GALLERY)
    assert re.findall(r"^== (\w+):", printed, re.MULTILINE) == list(WANTED)
    assert printed.count("\nfaulty raises CompileError") == 1
    assert printed.count("\nfaulty raises CheckError") + 1 == printed.count("\nmended gives") == len(WANTED)
