"""The nodes of ai.onnx.ml that prepare features for a model, or label its scores."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.fallback.node_cache import cached_per_node
from opdock.opset.fallback.scores import class_labels
from opdock.opset.nodes import Node

_LIST_DTYPES = {"string": np.dtype(object), "int64": np.dtype(np.int64), "float": np.dtype(np.float32)}
"""The dtype of an attribute such as `keys_floats`, by the word in its name."""


def _per_feature(node: Node, name: str, x: Array, dtype: Any, default: float | None = None) -> Array:
    """Return an attribute that has one value for all features, or one for each along the last axis."""
    values = np.array(node.attrs.get(name, () if default is None else [default]), dtype)
    if values.shape not in ((1,), x.shape[-1:]):
        raise ValueError(
            f"its {name} has {values.size} values, and its input the shape {list(x.shape)}; "
            "give one value, or one for each feature"
        )
    return values.squeeze()


def _scaler(node: Node, x: Array) -> Array:
    offset, scale = _per_feature(node, "offset", x, float, 0), _per_feature(node, "scale", x, float, 1)
    return np.asarray((x.astype(np.float64) - offset) * scale, np.float32)


def _imputer(node: Node, x: Array) -> Array:
    kind = "float" if x.dtype.kind == "f" else "int64"
    replaced = node.attrs.get(f"replaced_value_{kind}", 0)
    is_missing = np.isnan(x) if math.isnan(replaced) else x == replaced
    return np.where(is_missing, _per_feature(node, f"imputed_value_{kind}s", x, x.dtype), x)


def _binarizer(node: Node, x: Array) -> Array:
    return np.asarray(x > node.attrs.get("threshold", 0.0), x.dtype)


def _normalizer(node: Node, x: Array) -> Array:
    wide = x.astype(np.float64)
    norm = node.choice("norm", ("MAX", "L1", "L2"))
    if norm == "MAX":
        divisors = wide.max(axis=-1, keepdims=True, initial=-np.inf)
    else:
        divisors = np.linalg.norm(wide, 1 if norm == "L1" else 2, axis=-1, keepdims=True)
    return np.asarray(wide / np.where(divisors == 0, 1, divisors), np.float32)


def _array_feature_extractor(node: Node, x: Array, indices: Array) -> Array:
    if (outside := indices[(indices < 0) | (indices >= x.shape[-1])]).size:
        raise IndexError(f"it has the index {outside[0]}; give indices from 0 to {x.shape[-1] - 1}")
    return np.atleast_2d(x).take(indices.ravel(), axis=-1)


def _feature_vectorizer(node: Node, *inputs: Array) -> Array:
    widths = node.attrs.get("inputdimensions", ())
    if len(widths) != len(inputs):
        raise ValueError(
            f"it has {len(widths)} inputdimensions; give one for each of its {len(inputs)} inputs"
        )
    blocks = []
    for rows, width in zip(map(np.atleast_2d, inputs), widths, strict=True):
        # An input of another width is cut, or padded with zeros, as in ONNX Runtime.
        block = rows.reshape(len(rows), math.prod(rows.shape[1:]))[:, :width].astype(np.float32)
        blocks.append(np.pad(block, [(0, 0), (0, width - block.shape[1])]))
    return np.hstack(blocks)


class _Lookup:
    """A table from keys to values. A NaN finds a NaN, and the last of equal keys counts."""

    def __init__(self, keys: Array, values: Array, default: object) -> None:
        if len(keys) != len(values):
            raise ValueError(f"it has {len(keys)} keys and {len(values)} values; give as many of each")
        self._has_strings = keys.dtype == object
        self._places = {key: place for place, key in enumerate(self._comparable(keys))}
        self._values = np.append(values, np.array(default, values.dtype))

    def __call__(self, x: Array) -> Array:
        if (x.dtype == object) != self._has_strings:
            wanted = "strings" if self._has_strings else "numbers"
            raise ValueError(f"its keys are {wanted}, and its input is not; cast the input to {wanted}")
        places = np.array([self._places.get(key, -1) for key in self._comparable(x)], np.intp)
        return self._values[places].reshape(x.shape)

    @staticmethod
    def _comparable(keys: Array) -> Iterable[object]:
        """Return the keys as Python objects, with None for a NaN, which does not equal itself."""
        return (key if key == key else None for key in keys.ravel().tolist())


def _default(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> object:
    """Return the value that an encoder gives for an unknown key."""
    if "default_tensor" in attrs:
        return attrs["default_tensor"].item()
    if dtype.kind == "O":
        return attrs.get("default_string", "_Unused")
    return attrs.get("default_float", -0.0) if dtype.kind == "f" else attrs.get("default_int64", -1)


def _listed(node: Node, prefix: str) -> Array:
    """Return whichever attribute with this prefix is set, as a tensor or as a list of one type."""
    if f"{prefix}_tensor" in node.attrs:
        return np.ravel(node.attrs[f"{prefix}_tensor"])
    for kind, dtype in _LIST_DTYPES.items():
        if node.attrs.get(f"{prefix}_{kind}s"):
            return np.array(node.attrs[f"{prefix}_{kind}s"], dtype)
    raise ValueError(f"it has no {prefix}; give them in an attribute such as {prefix}_strings")


@cached_per_node
def _label_lookup(node: Node) -> _Lookup:
    values = _listed(node, "values")
    return _Lookup(_listed(node, "keys"), values, _default(node.attrs, values.dtype))


@cached_per_node
def _category_lookups(node: Node) -> tuple[_Lookup, _Lookup]:
    """Return the tables from strings and from integers, of a CategoryMapper or the first LabelEncoder."""
    strings = np.array(node.attrs.get("cats_strings") or node.attrs.get("classes_strings", ()), object)
    integers = np.array(node.attrs.get("cats_int64s", range(len(strings))), np.int64)
    return (
        _Lookup(strings, integers, _default(node.attrs, integers.dtype)),
        _Lookup(integers, strings, _default(node.attrs, strings.dtype)),
    )


def _category_mapper(node: Node, x: Array) -> Array:
    from_strings, from_integers = _category_lookups(node)
    return from_strings(x) if x.dtype == object else from_integers(x)


def _label_encoder(node: Node, x: Array) -> Array:
    return _category_mapper(node, x) if node.opset < 2 else _label_lookup(node)(x)


@cached_per_node
def _column_lookup(node: Node) -> tuple[_Lookup, int]:
    """Return a OneHotEncoder's table from categories to columns, and its number of columns."""
    categories = _listed(node, "cats")
    return _Lookup(categories, np.arange(len(categories)), -1), len(categories)


def _one_hot_encoder(node: Node, x: Array) -> Array:
    lookup, width = _column_lookup(node)
    columns = lookup(np.asarray(np.trunc(x)) if x.dtype.kind == "f" else x)
    if not node.attrs.get("zeros", 1) and (columns < 0).any():
        raise ValueError(
            f"it has no category {x[columns < 0].tolist()[0]!r}; give one that it was trained on"
        )
    return np.asarray(columns[..., None] == np.arange(width), np.float32)


def _zip_map(node: Node, scores: Array) -> list[dict[Any, float]]:
    labels = class_labels(node).tolist()
    if scores.ndim > 2 or scores.shape[-1:] != (len(labels),):
        raise ValueError(f"its input has the shape {list(scores.shape)}; give [examples, {len(labels)}]")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()]


FALLBACKS: dict[str, Fallback] = {
    "ai.onnx.ml.ArrayFeatureExtractor": _array_feature_extractor,
    "ai.onnx.ml.Binarizer": _binarizer,
    "ai.onnx.ml.CategoryMapper": _category_mapper,
    "ai.onnx.ml.FeatureVectorizer": _feature_vectorizer,
    "ai.onnx.ml.Imputer": _imputer,
    "ai.onnx.ml.LabelEncoder": _label_encoder,
    "ai.onnx.ml.Normalizer": _normalizer,
    "ai.onnx.ml.OneHotEncoder": _one_hot_encoder,
    "ai.onnx.ml.Scaler": _scaler,
    "ai.onnx.ml.ZipMap": _zip_map,
}
