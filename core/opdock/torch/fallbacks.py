"""Count, name or refuse the work that a compiled graph leaves to torch."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from opdock.plugin import Status, UnsupportedError
from opdock.plugin.errors import FallbackWarning
from opdock.runtime.device import Device


def with_fallbacks(
    run: Callable[..., Any], device: Device, counts: Mapping[str, int], reasons: Mapping[str, str]
) -> Callable[..., Any]:
    """Return a function that applies the device's policy to a graph's fallbacks, and then runs the graph.

    That happens in the call and not while compiling, since torch wraps or swallows a compiler's errors.

    Args:
        run: Runs the graph.
        device: Has the policy and the counts.
        counts: How often each run falls back, by the name of the operator or the cause.
        reasons: By the same names, a clause that says why.
    """
    if not counts:
        return run
    listed = "; ".join(f"{name}, since {reason}" for name, reason in reasons.items())
    has_warned = False

    def run_counted(*args: Any) -> Any:
        nonlocal has_warned
        if device._fallback == "error":
            raise UnsupportedError(
                f"fallback is 'error', but torch would have to run {listed}. Change the module, or allow "
                "that with options={'fallback': 'allow'}",
                code=Status.NO_KERNEL,
            )
        if device._fallback == "warn" and not has_warned:
            has_warned = True
            warnings.warn(f"torch runs {listed}", FallbackWarning, stacklevel=1)
        with device._context.lock:
            device._context.fallbacks.update(counts)
        return run(*args)

    return run_counted
