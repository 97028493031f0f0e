"""The process in which checks run, so that a backend can hang or crash without taking the kit along."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from opdock.backends import Backend
from opdock.conformance import checks  # noqa: F401 - importing registers them
from opdock.conformance.trials import CHECKS, NotProvidedError, Options, Trial
from opdock.plugin import Error


def _verdict(name: str, options: Options, announce: Callable[[str], None]) -> tuple[str, str]:
    try:
        trial = Trial(options, announce)
        verdict = "passed", ""
        try:
            CHECKS[name](trial)
        except NotProvidedError as lack:
            verdict = "unsupported", str(lack)
        announce("closing the device")
        trial.dev.close()
    except Error as error:
        return "wrong", "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        return "wrong", traceback.format_exc()
    return verdict


def _serve(pipe: Connection) -> None:
    options = pipe.recv()
    # A slow import must not count against the first check's timeout. If it fails, that check says why.
    with contextlib.suppress(Error):
        Backend(options.backend).load()
    pipe.send(("running", ""))
    while name := pipe.recv():
        pipe.send(_verdict(name, options, lambda case: pipe.send(("running", case))))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
