"""The allocator, against a map of the heap's every grain."""

import re

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import opdock as od
from opdock import shmem

ARENA, GRAIN = 4096, 16
STEPS = st.lists(
    st.tuples(st.integers(0, 1200), st.sampled_from([None, 8, 64, 256])) | st.integers(0, 9), max_size=25
)


def allocate(me, n_pes, steps, arena):
    """With all of the heap taken but an aligned arena."""
    free_part, fillers, size = shmem.alloc(arena, align=4096), [], 2**28
    while size >= 16:
        try:
            fillers.append(shmem.alloc(size, clear=False))
        except od.OutOfMemoryError:
            size //= 2
    base = np.asarray(free_part).ctypes.data
    shmem.free(free_part)
    live, offsets = [], []
    for step in steps:
        if isinstance(step, tuple):
            try:
                live.append(shmem.empty(step[0], "u1", align=step[1]))
                offsets.append(live[-1].ctypes.data - base)
            except od.OutOfMemoryError:
                offsets.append(None)
        elif live:
            shmem.free(live.pop(step % len(live)))
    for each in live + fillers:
        shmem.free(each)
    return offsets


def best_fit(steps):
    grains, live, offsets = bytearray(b"." * (ARENA // GRAIN)), [], []
    for step in steps:
        if isinstance(step, tuple):
            count, alignment = max(-(-step[0] // GRAIN), 1), max((step[1] or 0) // GRAIN, 1)
            holes = sorted((hole.end() - hole.start(), hole.start()) for hole in re.finditer(rb"\.+", grains))
            starts = [(start + -start % alignment, start + size) for size, start in holes]
            first = next((start for start, end in starts if start + count <= end), None)
            offsets.append(None if first is None else first * GRAIN)
            if first is not None:
                grains[first : first + count] = b"#" * count
                live.append((first, count))
        elif live:
            first, count = live.pop(step % len(live))
            grains[first : first + count] = b"." * count
    return offsets


@settings(max_examples=25)
@example([(16, None), (16, 256), 0, (4000, None)])
@given(STEPS)
def test_every_pe_gets_the_best_fit(job, steps):
    assert job.run(allocate, steps, ARENA) == [best_fit(steps)] * job.n_pes


def test_arrays_have_numpys_layout_and_ptr_reaches_a_peers(job):
    def make(me, n_pes):
        fortran = shmem.array(np.full((2, 3), me).T)
        raw = shmem.fromalloc(shmem.alloc(6, 2), (2, 3), "i2", "F")
        theirs = shmem.ptr(fortran[::-2], (me + 1) % n_pes)
        is_mapped = shmem.TEAM_SHARED.n_pes() == n_pes
        accessible = [shmem.addr_accessible(each, 0) for each in (np.from_dlpack(raw), raw.copy())]
        seen = theirs.tolist() == [[(me + 1) % n_pes] * 2] * 2 if is_mapped else theirs is None
        return fortran.strides, raw.strides, shmem.full((), 2.5).tolist(), accessible, seen

    assert job.run(make) == [((8, 24), (2, 4), 2.5, [True, False], True)] * job.n_pes
