"""Start a worker process, and watch it."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from typing import IO

from opdock.conformance.trials import Options

START_SECONDS = 30
"""Beyond the timeout, for a new process to import everything."""
SHOWN_LINES = 25
_NOISE = re.compile(
    r"Extension modules:|  File .*(/(hypothesis|pluggy|threading|opdock/(?!conformance/checks))|<frozen)"
)


class Worker:
    def __init__(self, options: Options) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-X",
                    "faulthandler",
                    "-m",
                    "opdock.conformance.worker",
                    str(theirs.fileno()),
                ],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _kill, self._process, self._output)
        self._pipe.send(options)
        self._is_new = True

    def run(self, name: str, timeout: float) -> tuple[str, str]:
        """The outcome and its detail. `timeout` is for each case of the check."""
        case, start = "", self._output.seek(0, os.SEEK_END)
        try:
            self._pipe.send(name)
            if self._is_new:
                self._pipe.poll(START_SECONDS)
            self._is_new = False
            while self._pipe.poll(timeout):
                outcome, detail = self._pipe.recv()
                if outcome != "running":
                    return outcome, detail
                case = detail and f"\n  last case: {detail}"
        except (EOFError, OSError):
            code = self._process.wait()
            ending = (
                f"got signal {-code} ({signal.strsignal(-code)})"
                if code < 0
                else f"exited with status {code}"
            )
            return "crashed", f"the process {ending}{case}{self._printed(start)}"
        self._process.send_signal(signal.SIGABRT)  # which makes faulthandler print where each thread is
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return (
            "hung",
            f"nothing happened for {timeout:g} s; "
            f"if it is only slow, allow longer with --timeout{case}{self._printed(start)}",
        )

    def _printed(self, start: int) -> str:
        """The end of its output, less the frames that belong to the kit and its libraries."""
        self._output.seek(max(start, self._output.seek(0, os.SEEK_END) - 2**16))
        lines = self._output.read().decode(errors="replace").splitlines()
        kept = [line for line in lines if line.strip() and not _NOISE.match(line)]
        dump = next((i for i, line in enumerate(kept) if "Fatal Python error" in line), len(kept))
        shown = kept[:dump][-SHOWN_LINES:] + kept[dump:][:SHOWN_LINES]
        return "".join(f"\n  | {line}" for line in shown)


def _kill(process: subprocess.Popen[bytes], output: IO[bytes]) -> None:
    """With whatever the backend has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    output.close()
