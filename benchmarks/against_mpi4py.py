"""SHMEM on numba_fast, side by side with mpi4py: python benchmarks/against_mpi4py.py

Each contender runs in a job of its own, in interleaved rounds, and checks its results.
"""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
import time
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROUNDS = 7
FLOATS = 4 * 2**20
TARGETS = {
    "8-byte put": 2.0,
    "fetch-add": 2.0,
    "barrier": 2.0,
    "16 MB put": 1.2,
    "16 MB put, both ways at once": 1.0,
    "16 MB all-reduce": 3.0,
}
SMALL_CALLS, LARGE_CALLS = 20_000, 30
Figures = dict[str, float]


def timed(actions: list[Callable[[], object]], barrier: Callable[[], object]) -> Figures:
    """Microseconds for each of `TARGETS`. Both PEs make each call at once, but for the plain 16 MB put."""
    figures = {}
    for name, action in zip(TARGETS, actions, strict=True):
        calls = LARGE_CALLS if "MB" in name else SMALL_CALLS
        for _ in range(2):  # the first warms up
            barrier()
            start = time.perf_counter()
            for _ in range(calls):
                action()
            figures[name] = (time.perf_counter() - start) / calls * 1e6
    barrier()
    return figures


def with_opdock() -> tuple[int, Figures]:
    from opdock import shmem

    me = shmem.my_pe()
    word, counter, seven = shmem.zeros(1, np.int64), shmem.zeros(1, np.int64), np.array([7])
    large, total, parts = (shmem.ones(FLOATS, np.float32) for _ in range(3))
    twos = np.full(FLOATS, 2, np.float32)

    def put_word() -> None:
        shmem.put(word, seven, 1 - me)
        shmem.quiet()

    def fetch_add() -> None:
        shmem.atomic_fetch_add(counter, 1, 1 - me)

    def put_large() -> None:
        shmem.put(large, twos, 1 - me)
        shmem.quiet()

    figures = timed(
        [
            put_word,
            fetch_add,
            shmem.barrier_all,
            lambda: None if me else put_large(),
            put_large,
            lambda: shmem.sum_reduce(total, parts),
        ],
        shmem.barrier_all,
    )
    assert (word[0], counter[0], *np.unique(large), *np.unique(total)) == (7, 2 * SMALL_CALLS, 2, 2)
    return me, figures


def with_mpi4py() -> tuple[int, Figures]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    me, window = world.rank, MPI.Win.Allocate(4096 + 4 * FLOATS, comm=world)
    memory = np.asarray(window.tomemory())
    memory[:] = 0
    # Of the ways to give a small buffer, these are the fastest.
    seven, one, old = bytearray(np.int64(7).tobytes()), array("q", [1]), array("q", [0])
    total, parts, twos = (np.full(FLOATS, value, np.float32) for value in (0, 1, 2))
    window.Lock_all(MPI.MODE_NOCHECK)

    def put_word() -> None:
        window.Put(seven, 1 - me)
        window.Flush(1 - me)

    def fetch_add() -> None:
        window.Fetch_and_op(one, old, 1 - me, 8)
        window.Flush(1 - me)

    def put_large() -> None:
        window.Put(twos, 1 - me, 4096)
        window.Flush(1 - me)

    figures = timed(
        [
            put_word,
            fetch_add,
            world.Barrier,
            lambda: None if me else put_large(),
            put_large,
            lambda: world.Allreduce(parts, total),
        ],
        world.Barrier,
    )
    window.Unlock_all()
    large = memory[4096:].view(np.float32)
    assert (*memory[:16].view(np.int64), *np.unique(large), *np.unique(total)) == (7, 2 * SMALL_CALLS, 2, 2)
    window.Free()
    return me, figures


def crowded() -> tuple[int, Figures]:
    """A barrier, a contended atomic and a small reduction in each step."""
    from opdock import shmem

    counter, total, steps = shmem.zeros(1, np.int64), shmem.zeros(16), []
    for _ in range(5000):
        start = time.perf_counter()
        shmem.atomic_inc(counter, 0)
        shmem.barrier_all()
        shmem.sum_reduce(total, np.ones(16))
        steps.append((time.perf_counter() - start) * 1e6)
    assert (shmem.atomic_fetch(counter, 0), total[0]) == (len(steps) * shmem.n_pes(), shmem.n_pes())
    return shmem.my_pe(), {"median": statistics.median(steps), "slowest": max(steps)}


def overlapped() -> tuple[int, Figures]:
    """A 64 MB put and about as much computing, one after the other and at once."""
    from opdock import shmem

    target, source, values = (
        shmem.zeros(4 * FLOATS, np.float32),
        np.ones(4 * FLOATS, np.float32),
        np.ones(4096),
    )

    def microseconds(put: Callable[..., None]) -> float:
        start = time.perf_counter()
        put(target, source, 0)
        for _ in range(200):
            np.sin(values)
        shmem.quiet()
        return (time.perf_counter() - start) * 1e6

    pairs = [(microseconds(shmem.put), microseconds(shmem.put_nbi)) for _ in range(21)]
    assert target.all()
    return 0, {"ratio": statistics.median(apart / together for apart, together in pairs)}


def job(launcher: str, n_pes: int, name: str) -> Figures:
    scripts = Path(sysconfig.get_path("scripts"))
    start = [scripts / "mpiexec", "-n", str(n_pes), sys.executable]
    command = start if launcher == "mpiexec" else [scripts / "opdock", "spawn", "-n", str(n_pes)]
    environment = os.environ | {"OPDOCK_BACKEND": "numba_fast"}
    figures: Figures = json.loads(
        subprocess.check_output([*map(str, command), __file__, name], env=environment)
    )
    return figures


def main() -> None:
    rounds = [(job("spawn", 2, "with_opdock"), job("mpiexec", 2, "with_mpi4py")) for _ in range(ROUNDS)]
    is_met = True
    for name, target in TARGETS.items():
        ours, theirs = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
        ratios = [mpi[name] / opdock[name] for opdock, mpi in rounds]
        is_met &= (ratio := statistics.median(ratios)) >= target
        print(
            f"{name}: {ours:.2f} us against {theirs:.2f}, {ratio:.2f} times as fast "
            f"({min(ratios):.2f} to {max(ratios):.2f}; at least {target})"
        )
    steps = job("spawn", 8, "crowded")
    print(f"a step of 8 PEs: median {steps['median']:.0f} us, slowest {steps['slowest']:.0f} us")
    print(f"put_nbi while computing, against put: {job('spawn', 1, 'overlapped')['ratio']:.2f} times as fast")
    sys.exit(not is_met)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    pe, result = globals()[sys.argv[1]]()
    if pe == 0:
        print(json.dumps(result))
