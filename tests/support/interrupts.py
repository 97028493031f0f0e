"""Raise an interrupt at each point of a call in turn, as SQLite's tests fail each allocation in turn.

A point is a place in the code where a signal's handler could raise: as a function is entered or returns,
after a call of C, and inside a wait for a lock. A place that a call reaches many times is one point.
"""

import dis
import inspect
import sys
import threading
import zlib

_RESUME = dis.opmap["RESUME"]
_RETURNS = {dis.opmap["RETURN_VALUE"], dis.opmap.get("RETURN_CONST")}


def _can_land(frame, event, callee):
    if event == "c_call":  # C code that does not wait never looks for signals
        return callee.__name__ in ("acquire", "sleep")
    if event == "c_return":
        return True
    # A frame that an exception unwinds, or a generator that is thrown away, looks for none either.
    instruction = frame.f_code.co_code[frame.f_lasti]
    if event == "call":
        return not frame.f_code.co_flags & inspect.CO_GENERATOR or instruction == _RESUME
    return event == "return" and instruction in _RETURNS


def interrupt_each_point(call, check, *, prepare=lambda: None, kind=KeyboardInterrupt, one_in=1):
    """Repeat `prepare()`, `call(prepared)` and `check(prepared)`, and interrupt each call at a new point.

    The interrupt must come out of the call as it is. It is kept alive during the check, with its
    traceback, as a notebook keeps it. `one_in` takes a fixed sample of the points. Returns those visited.
    """
    visited, places = {}, []

    def hook(frame, event, callee):
        code = frame.f_code
        point = id(code), frame.f_lasti, event
        if point in visited or code.co_filename == __file__ or not _can_land(frame, event, callee):
            return
        visited[point] = code  # which keeps the id its own
        if zlib.crc32(f"{code.co_qualname} {frame.f_lasti} {event}".encode()) % one_in == 0:
            sys.setprofile(None)
            places.append(f"{event} in {code.co_qualname}, at {code.co_filename}:{frame.f_lineno}")
            raise interrupt

    while True:
        prepared, interrupt, count, caught = prepare(), kind(), len(places), None
        try:
            sys.setprofile(hook)
            call(prepared)
        except BaseException as error:
            caught = error
        finally:
            sys.setprofile(None)
        if len(places) == count:
            if caught:
                raise caught
            check(prepared)
            return places
        try:
            if caught is not interrupt:
                raise AssertionError(f"the interrupt was lost, and the call gave {caught!r}") from caught
            check(prepared)
        except BaseException as error:
            error.add_note(f"The call was interrupted at: {places[-1]}")
            raise


def close_in_time(closable, seconds=30):
    """Close it on another thread, which finds any lock that this one has left held."""
    errors = []

    def close():
        try:
            closable.close()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=close, daemon=True)
    thread.start()
    thread.join(seconds)
    assert not thread.is_alive(), "close() hangs"
    assert not errors, errors
