"""The process's open devices, and what collection, exit and fork do to them."""

import atexit
import os
import sys
import threading
import weakref
from functools import partial

from opdock.runtime.context import Context
from opdock.runtime.failures import unattended
from opdock.runtime.tasks import this_thread
from opdock.runtime.timeline import Timeline

_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def watch(device: object, context: Context) -> None:
    """Close the context once the device is collected, or the process exits."""
    _contexts.add(context)
    weakref.finalize(device, _close_collected, context).atexit = False


def all_timelines() -> list[Timeline]:
    return [timeline for context in list(_contexts) for timeline in context.timelines()]


def _close_collected(context: Context) -> None:
    if all(timeline.is_idle for timeline in context.timelines()):
        unattended(context.close)
    else:  # the collector may be running on a stream's own thread, which must not wait for itself
        context.close_in_background()


def _close_at_exit(context: Context) -> None:
    if hasattr(sys, "last_value"):  # the program is ending with an exception
        context.cancel()
    if any(timeline.is_winding_down for timeline in context.timelines()):
        return  # a cancelled block may never end, and its memory must stay until it does
    context.close()
    context.drain()  # in case it is being closed in the background
    context.report_failures()


def _close_all() -> None:
    for context in list(_contexts):
        unattended(partial(_close_at_exit, context))


def _disown_all() -> None:
    for context in _contexts:
        context.lock = threading.RLock()
        context.closed_because = "belongs to the process that this one was forked from"
    _contexts.clear()
    this_thread.serves_a_stream = False


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
