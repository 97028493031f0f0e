"""Nodes on strings, and the conversions between strings and numbers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.fallback.node_cache import cached_per_node
from opdock.opset.fallback.regex import compile_re2
from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError
from opdock.runtime.memory.conversion import number_kind


def strings_to_numbers(array: Array, dtype: np.dtype[Any]) -> Array:
    """Parse each string as Cast does, and raise `ValueError` for one that is no number.

    For an integer or a bool, a fraction is dropped, and a value beyond the dtype's range wraps around.
    """
    texts = array.ravel().tolist()
    if number_kind(dtype) == "integer":
        numbers = np.array([_parse_integer(text) % 2**64 for text in texts], np.uint64)
    else:
        numbers = np.array([_parse_float(text) for text in texts], np.float64)
    return numbers.astype(dtype).reshape(array.shape)


def _in_c_syntax(text: str) -> str:
    """Return the text, unless it has what only Python reads in a number: "_", or other scripts' digits."""
    if "_" in text or not text.isascii():
        raise ValueError(text)
    return text


def _parse_float(text: str) -> float:
    try:
        return float(_in_c_syntax(text))
    except ValueError:
        raise ValueError(f"{text!r} is no number; give one such as '3.14', '1e-5' or 'INF'") from None


def _parse_integer(text: str) -> int:
    try:
        number: float = int(_in_c_syntax(text))  # a float would round integers beyond 2**53
    except ValueError:
        number = _parse_float(text)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{text!r} fits no integer of 64 bits; cast it to a float")
    return int(number)


def numbers_to_strings(array: Array) -> Array:
    """Print each number as Cast does in ONNX Runtime: a float has 8 digits, and a bool is "0" or "1"."""
    if number_kind(array.dtype) == "integer":
        texts = [str(int(number)) for number in array.ravel().tolist()]
    else:
        texts = [_format_float(number) for number in array.astype(np.float64).ravel().tolist()]
    return np.array(texts, object).reshape(array.shape)


def _format_float(number: float) -> str:
    if math.isnan(number):
        return "NaN"
    return f"{number:.8g}".replace("inf", "INF")


def _lower(text: str) -> str:
    """Map one character to one, whatever its neighbours, as C's towlower does."""
    return "".join(character.lower()[0] for character in text)


def _upper(text: str) -> str:
    """Map one character to one, as C's towupper does, so that "ß" stays as it is."""
    return "".join(
        next(mapped for mapped in (character.upper(), character.title(), character) if len(mapped) == 1)
        for character in text
    )


_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}


def _string_normalizer(node: Node, x: Array) -> Array:
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ValueError(f"its input has the shape {list(x.shape)}; give one of [C] or [1, C]")
    if (locale := node.attrs.get("locale", "")).startswith(("tr", "az")):
        raise UnsupportedError(f"its locale is {locale!r}, which has its own capitals for i")
    change_case = _CASE_CHANGES[node.choice("case_change_action", _CASE_CHANGES)]
    folded = str if node.attrs.get("is_case_sensitive") else _lower
    stopwords = {folded(word) for word in node.attrs.get("stopwords", ())}
    kept = [change_case(text) for text in x.flat if folded(text) not in stopwords]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


def _string_concat(node: Node, first: Array, second: Array) -> Array:
    return np.asarray(np.add(first, second), object)


def _string_split(node: Node, x: Array) -> tuple[Array, Array]:
    delimiter, maxsplit = node.attrs.get("delimiter"), node.attrs.get("maxsplit", -1)

    def split(text: str) -> list[str]:
        if not delimiter:
            return text.strip().split(None, maxsplit)
        return text.split(delimiter, maxsplit) if text else []

    rows = [split(text) for text in x.flat]
    width = max(map(len, rows), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return padded.reshape(*x.shape, width), np.array([*map(len, rows)], np.int64).reshape(x.shape)


def _regex_full_match(node: Node, x: Array) -> Array:
    pattern = compile_re2(node.attrs.get("pattern", ""))
    return np.array([pattern.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)


@cached_per_node
def _ngram_places(node: Node) -> dict[tuple[Any, ...], int]:
    """Return the position of each n-gram in the node's pool."""
    pool = node.attrs.get("pool_strings") or node.attrs.get("pool_int64s", [])
    starts = node.attrs["ngram_counts"]
    ngrams = [
        tuple(pool[first : first + length])
        for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1)
        for first in range(start, min(end, len(pool)), length)
    ]
    columns = node.attrs["ngram_indexes"]
    if len(columns) != len(ngrams) or min(columns) < 0:
        raise ValueError(f"its pool has {len(ngrams)} n-grams; give each an index from 0 in ngram_indexes")
    return {ngram: place for place, ngram in enumerate(ngrams)}


def _ngrams(tokens: Sequence[Any], lengths: Iterable[int], max_skip_count: int) -> Iterator[tuple[Any, ...]]:
    """Yield each n-gram of these lengths whose tokens are evenly spaced, with few enough skipped."""
    for length in lengths:
        # A single token has no gaps, so it is counted once, however many tokens may be skipped.
        widest_gap = 0 if length == 1 else min(max_skip_count, len(tokens))
        for step in range(1, widest_gap + 2):
            yield from zip(*(tokens[place * step :] for place in range(length)), strict=False)


def _tf_idf_vectorizer(node: Node, x: Array) -> Array:
    attrs, places = node.attrs, _ngram_places(node)
    if x.ndim > 2:
        raise ValueError(f"its input has the shape {list(x.shape)}; give one of [C] or [N, C]")
    if attrs["mode"] not in ("TF", "IDF", "TFIDF"):
        raise ValueError(f"its mode is {attrs['mode']!r}; give TF, IDF or TFIDF")
    rows = np.atleast_2d(x)
    lengths = range(attrs["min_gram_length"], min(attrs["max_gram_length"], rows.shape[1]) + 1)
    columns = attrs["ngram_indexes"]
    weights = None if attrs["mode"] == "TF" else attrs.get("weights")
    y = np.zeros((len(rows), max(columns) + 1), np.float32)
    for row, tokens in zip(y, rows.tolist(), strict=True):
        ngrams = _ngrams(tokens, lengths, attrs["max_skip_count"])
        for place, count in Counter(places[ngram] for ngram in ngrams if ngram in places).items():
            frequency = 1 if attrs["mode"] == "IDF" else count
            row[columns[place]] += frequency * (weights[place] if weights else 1)
    return y.reshape(*x.shape[:-1], y.shape[1])


FALLBACKS: dict[str, Fallback] = {
    "RegexFullMatch": _regex_full_match,
    "StringConcat": _string_concat,
    "StringNormalizer": _string_normalizer,
    "StringSplit": _string_split,
    "TfIdfVectorizer": _tf_idf_vectorizer,
}
