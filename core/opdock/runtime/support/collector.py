"""Keep Python's cycle collector out of work that makes many objects and no garbage."""

import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def without_collections(work: Callable[[], T]) -> T:
    """Return the result of some work, during which no cycles are collected.

    The collector runs whenever so many objects have been made, and at times visits every object of the
    process. That is a sixth of the time for loading and tracing a model, and more beside a large framework.
    """
    if not gc.isenabled():
        return work()
    try:
        gc.disable()
        return work()
    finally:
        gc.enable()
