"""Keep what a formula derives from a node's attributes, so that each run does not derive it again."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from opdock.opset.nodes import Node

_Derived = TypeVar("_Derived")


def cached_per_node(derive: Callable[[Node], _Derived]) -> Callable[[Node], _Derived]:
    """Call `derive` once for each node, and keep its result for as long as the node's model lives."""
    results: WeakKeyDictionary[Node, _Derived] = WeakKeyDictionary()

    @wraps(derive)
    def cached(node: Node) -> _Derived:
        if node not in results:
            results[node] = derive(node)
        return results[node]

    return cached
