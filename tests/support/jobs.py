"""SHMEM jobs for tests. Run as a program, it is a PE that calls whatever function the test sends."""

import marshal
import os
import pickle
import subprocess
import sys
import sysconfig
import textwrap
import time
import types
from pathlib import Path

import numpy as np

import opdock as od

SCRIPTS = Path(sysconfig.get_path("scripts"))
ACROSS_HOSTS = {"OPDOCK_SHMEM_TRANSPORT": "mpi", "MPIR_CVAR_NOLOCAL": "1"}
PRELUDE = "import os, signal, sys, time\nimport numpy as np\nimport opdock as od\nfrom opdock import shmem\n"


def start(launcher, n_pes, backend, *arguments, variables=None, **options):
    """The launcher is python, spawn, mpiexec, or `hosts` for mpiexec with the cross-host path forced."""
    prefixes = {
        "python": [sys.executable],
        "spawn": [sys.executable, "-m", "opdock", "spawn", "-n", n_pes],
        "mpiexec": [SCRIPTS / "mpiexec", "-n", n_pes, sys.executable],
    }
    command = [*prefixes["mpiexec" if launcher == "hosts" else launcher], *arguments]
    environment = os.environ | {"OPDOCK_BACKEND": backend, "OPDOCK_SHMEM_TIMEOUT": "60"} | (variables or {})
    environment |= ACROSS_HOSTS if launcher == "hosts" else {}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes | options)


def finish(process):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def program(folder, source):
    path = folder / "program.py"
    path.write_text(PRELUDE + "me = shmem.my_pe()\n" + textwrap.dedent(source))
    return path


class Job:
    def __init__(self, folder, launcher, n_pes, backend):
        self.launcher, self.n_pes, self.backend = launcher, n_pes, backend
        self._folder = folder
        self._process = None

    def run(self, function, *arguments):
        """Each PE's result of `function(me, n_pes, *arguments)`, or the `od.Error` that it raised.

        The function sees only `np`, `od`, `shmem` and `time`.
        """
        if self._process is None or self._process.poll() is not None:
            # Between calls, the others wait for PE 0 while it reads its input.
            patience = {"OPDOCK_SHMEM_TIMEOUT": "3600"}
            self._process = start(
                self.launcher, self.n_pes, self.backend, __file__, self._folder, variables=patience
            )
        (self._folder / "call").write_bytes(pickle.dumps((marshal.dumps(function.__code__), arguments)))
        print(file=self._process.stdin, flush=True)
        if not self._process.stdout.readline():
            raise AssertionError(self._process.stderr.read())
        return [pickle.loads((self._folder / str(pe)).read_bytes()) for pe in range(self.n_pes)]

    def close(self):
        if self._process:
            self._process.stdin.write("end\n")
            done, self._process = finish(self._process), None
            assert done.returncode == 0, done.stderr


def serve(folder):
    from opdock import shmem

    me, goes_on = shmem.my_pe(), shmem.zeros(1, bool)
    while True:
        shmem.broadcast(goes_on, np.array([me == 0 and sys.stdin.readline() == "\n"]), 0)
        if not goes_on[0]:
            return
        code, arguments = pickle.loads((folder / "call").read_bytes())
        names = {"__builtins__": __builtins__, "np": np, "od": od, "shmem": shmem, "time": time}
        function = types.FunctionType(marshal.loads(code), names)
        try:
            result = function(me, shmem.n_pes(), *arguments)
        except od.Error as error:
            result = error
        (folder / str(me)).write_bytes(pickle.dumps(result, protocol=5))
        shmem.barrier_all()
        if me == 0:
            print("done", flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
