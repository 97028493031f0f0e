"""Run a node on the host, at a graph break."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opdock.graph.running.values import RunValue, to_host
from opdock.opset.fallback.forms import Fallback, RandomFormula, TrustedForms
from opdock.opset.nodes import Deferred, Executor, Node
from opdock.plugin import OutOfMemoryError, UnsupportedError
from opdock.runtime.execution.commands import Label


def find_fallback(node: Node) -> Fallback | None:
    """Return what runs the node's op type on the host, if anything does."""
    from opdock.opset.fallback.table import FALLBACKS  # most models never need it

    return FALLBACKS.get(node.qualified_type)


def fallback_name(node: Node) -> str:
    """Return what a warning or a profile calls the code that runs this node on the host."""
    return "onnx.reference" if isinstance(find_fallback(node), TrustedForms) else "NumPy"


def on_host(node: Node, reason: str) -> Deferred:
    """Defer a node to the host. `reason` is a clause that says why no operator of ours serves it."""
    return Deferred(partial(_run, node, reason))


def _run(node: Node, reason: str, executor: Executor, values: Sequence[RunValue]) -> list[RunValue]:
    """Compute a node by its fallback, from the values that it reads."""
    if (fallback := find_fallback(node)) is None:
        raise _refusal(node, reason)
    inputs = [_read_only(to_host(value)) for value in values[: len(node.inputs)]]
    refusals: list[Exception] = []

    def compute() -> list[RunValue]:
        # A refusal is no failure of the stream that this runs on, so it is raised from outside.
        try:
            return _compute(executor, node, fallback, inputs)
        except UnsupportedError as error:
            refusals.append(_refusal(node, str(error)))
        except MemoryError as error:
            refusals.append(
                OutOfMemoryError(f"the host has no room to compute {node} ({error}); use smaller tensors")
            )
        except (ValueError, LookupError) as error:  # the node or its inputs are invalid
            refusals.append(error)
        return []

    results = executor.run.fall_back(
        compute, str(node), Label(node.op_type, fallback_name(node), node=node.name), reason
    )
    if refusals:
        raise refusals.pop()
    return results


def _compute(executor: Executor, node: Node, fallback: Fallback, inputs: Sequence[Any]) -> list[RunValue]:
    with np.errstate(all="ignore"):
        if isinstance(fallback, TrustedForms):
            fallback.check(node, inputs)
            results = executor.definitions.reference_results(node, inputs)
        elif isinstance(fallback, RandomFormula):
            results = fallback.draw(_generator(executor, node), node, *inputs)
        else:
            results = fallback(node, *inputs)
    return [_as_run_value(result) for result in (results if isinstance(results, tuple) else [results])]


def _generator(executor: Executor, node: Node) -> "np.random.RandomState":
    """Return a random node's generator, which is seeded once and goes on over a loaded model's runs."""
    by_node = executor.run.state
    if node not in by_node:
        # ONNX's node cases for Dropout expect this generator's draws. ONNX Runtime too seeds with 32 bits.
        seed = node.attrs.get("seed")
        by_node[node] = np.random.RandomState(None if seed is None else int(np.nan_to_num(seed)) % 2**32)
    generator: np.random.RandomState = by_node[node]
    return generator


def _refusal(node: Node, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"opdock cannot run {node} of opset {node.opset}, since {reason}; export the model without it, "
        f"or serve it with an operator of your own, as in load(operators={{{node.qualified_type!r}: yours}})"
    )


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def _as_run_value(result: Any) -> RunValue:
    """Make an array of a scalar, and hold strings as objects. A sequence's elements are not visited."""
    if result is None or isinstance(result, list):
        return result
    array = np.asarray(result)
    return array.astype(object) if array.dtype.kind in "UT" else array
