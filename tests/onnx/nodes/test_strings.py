"""Nodes on strings."""

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import Form, assert_agrees, node_test, shapes

STRINGS = np.dtype(object)
WORDS = st.sampled_from(["the", "The", "the cat", "café", "CAFÉ", "", " a  b ", "ß", "ΟΔΟΣ", "İ"])


@st.composite
def arrays(draw, elements, shape, dtype=object):
    shape = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    return np.array([draw(elements) for _ in np.ndindex(*shape)], dtype).reshape(shape)


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref", fallback="allow") as opened:
        yield opened


def run(device, op_type, x, **attrs):
    model = graphs.one_node(op_type, np.array(x, object), opset=20, **attrs)
    return opdock.onnx.load(model, device).run({"x": np.array(x, object)})["y"].tolist()


@node_test("StringNormalizer", dtypes=["object"], examples=2)
def test_normalizer(draw, form):
    return form.node(
        draw(arrays(WORDS, (*draw(st.sampled_from([(), (1,)])), draw(st.integers(1, 4))))),
        stopwords=draw(st.none() | st.lists(WORDS, min_size=1, max_size=3, unique_by=str.lower)),
        case_change_action=draw(st.sampled_from([None, "NONE", "LOWER", "UPPER"])),
        is_case_sensitive=draw(st.sampled_from([None, 0, 1])),
        locale="C.UTF-8",  # ONNX Runtime needs one that is installed
    )


def test_the_normalizer_keeps_accents_and_drops_only_whole_elements(device):
    assert run(device, "StringNormalizer", ["café"]) == ["café"]
    assert run(device, "StringNormalizer", ["the", "the cat"], stopwords=["the"]) == ["the cat"]
    assert run(device, "StringNormalizer", [["The"]], stopwords=["the"]) == [[""]]


@node_test("StringConcat", dtypes=["object"])
def test_concat(draw, form):
    shape = draw(shapes(max_rank=3, max_side=3))
    other = [draw(st.sampled_from([1, side])) for side in shape[draw(st.integers(0, len(shape))) :]]
    return form.node(*draw(st.permutations([draw(arrays(WORDS, shape)), draw(arrays(WORDS, other))])))


@node_test("StringSplit", dtypes=["object"], examples=2)
def test_split(draw, form):
    return form.node(
        draw(arrays(st.text("aé, ", max_size=7), shapes(max_rank=2, max_side=3))),
        outputs=2,
        delimiter=draw(st.sampled_from([None, "", ",", " ", ", ", "é"])),
        maxsplit=draw(st.none() | st.integers(0, 3)),
    )


def test_with_no_delimiter_any_whitespace_splits(device):
    """ONNX Runtime takes only a space for whitespace."""
    node = Form("StringSplit", 20, STRINGS).node(np.array(["\ta\nb c\r\n"], object), outputs=2)
    wanted = np.array([["a", "b", "c"]], object), np.int64([3])
    assert assert_agrees(device, node.giving(*wanted, unlike_runtime="it splits at spaces only"))


ATOMS = [
    *("a", "é", ".", r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", r"\x{e9}", r"\x41", r"\.", r"\Q.\E"),
    *("[[:alpha:]]", "[[:^digit:]]", "[^[:punct:]a]", r"[\d\s]", r"[^\W]", "[]a]", "[a[]", "[a&&b]", "[$]"),
    *(r"(?:a|\n)", "(?i:É)", "(?s:.)", "(?:a{,2})"),
]
PIECES = st.builds(str.__add__, st.sampled_from(ATOMS), st.sampled_from(["", "", "*", "+?", "{1,2}"]))
PATTERNS = st.lists(PIECES | st.sampled_from(["$", "^", r"\z", r"\b", "|", ".*"]), max_size=3).map("".join)
LETTERS = ["", *"aAé1٣_ \n\v.[]&$"]


@node_test("RegexFullMatch", dtypes=["object"], examples=3)
def test_regex(draw, form):
    texts = np.array([[first + second for first in LETTERS] for second in LETTERS], object)
    return form.node(texts, pattern=draw(st.sampled_from(["", "", "(?m)", "(?i)"])) + draw(PATTERNS))


@pytest.mark.parametrize("flags", ["", "(?i)"])
@pytest.mark.parametrize(
    "pattern", [r"\W", r"[\W_]+", r"[^\W\d]", r"[a\W-z]", r"[^^\W]", "[[:^lower:]]", "[^[:^upper:]1]"]
)
def test_a_class_is_negated_after_case_is_folded(device, flags, pattern):
    texts = np.array([*"aAbkKsSiIzZ1_-^é \n", "_ _"], object)
    assert assert_agrees(device, Form("RegexFullMatch", 20, STRINGS).node(texts, pattern=flags + pattern))


@pytest.mark.parametrize("pattern", [r"\p{Greek}", "a(?i)b", "a(?m:$)"])
def test_a_pattern_that_cannot_be_translated_is_refused(device, pattern):
    with pytest.raises(od.UnsupportedError, match="its pattern"):
        run(device, "RegexFullMatch", ["a"], pattern=pattern)


@node_test("TfIdfVectorizer", dtypes=["object", "int64", "int32"], examples=2)
def test_tf_idf(draw, form):
    tokens = st.sampled_from(["a", "", "é b"] if form.dtype == object else [3, 0, -7])
    groups = [
        draw(st.lists(st.tuples(*[tokens] * n), min_size=n == 2, max_size=4, unique=True)) for n in (1, 2, 3)
    ]
    flat = [[token for ngram in group for token in ngram] for group in groups]
    count, shortest = sum(map(len, groups)), draw(st.integers(1, 3))
    return form.node(
        draw(arrays(tokens, shapes(1, 2, min_side=1, max_side=7), form.dtype)),
        mode=draw(st.sampled_from(["TF", "IDF", "TFIDF"])),
        min_gram_length=shortest,
        max_gram_length=draw(st.integers(shortest, 3)),
        max_skip_count=draw(st.integers(0, 3)),
        ngram_counts=[0, len(flat[0]), len(flat[0]) + len(flat[1])],
        ngram_indexes=draw(st.permutations(range(count))),
        weights=draw(st.sampled_from([None, [0.5 + index for index in range(count)]])),
        **{"pool_strings" if form.dtype == object else "pool_int64s": [*flat[0], *flat[1], *flat[2]]},
    )


@pytest.mark.parametrize(
    ("to", "texts"),
    [
        (TensorProto.BOOL, ["0", "1", "-3", "00"]),
        (TensorProto.INT64, ["9007199254740993", "-9223372036854775808", "100.5", "-2.7", " 7", "+7"]),
        (TensorProto.UINT64, ["18446744073709551615"]),
        (TensorProto.INT8, ["-128", "127"]),
        (TensorProto.FLOAT, ["3.14", "1E8", "-1e-5", "+INF", "-inf", "NaN"]),
    ],
)
def test_strings_are_cast_to_numbers_as_in_onnx_runtime(device, to, texts):
    assert assert_agrees(device, Form("Cast", 21, STRINGS).node(np.array(texts, object), to=to))


@pytest.mark.parametrize(
    "numbers",
    [
        np.float32([0.1, 1, -0.0, 1e-7, 3e20, 314.15926, np.inf, -np.inf, np.nan]),
        np.float64([1 / 3, 1e300]),
        np.int64([2**53 + 1, -1]),
        np.array([True, False]),
    ],
)
def test_numbers_are_cast_to_strings_as_in_onnx_runtime(device, numbers):
    assert assert_agrees(device, Form("Cast", 21, numbers.dtype).node(numbers, to=TensorProto.STRING))


@pytest.mark.parametrize(("text", "message"), [("true", "no number"), ("1e30", "fits no integer")])
def test_a_string_that_is_no_integer_is_refused(device, text, message):
    with pytest.raises(od.Error, match=message):
        run(device, "Cast", [text], to=TensorProto.INT64)


@pytest.mark.parametrize("given", [["a\0"], [b"a\0"], np.array(["a\0"], object)])
def test_trailing_nuls_stay_in_inputs_and_in_initializers(device, given):
    model = graphs.model_from("(string[1] x) => (string[] y) { y = StringConcat(x, w) }", 20)
    model.graph.initializer.add(name="w", data_type=TensorProto.STRING, dims=[1], string_data=[b"b\0"])
    assert opdock.onnx.load(model, device).run({"x": given})["y"].tolist() == ["a\0b\0"]


def test_a_number_in_a_list_of_strings_is_refused(device):
    model = opdock.onnx.load(graphs.model_from("(string[2] x) => (string[] y) { y = Identity(x) }"), device)
    with pytest.raises(od.ArgumentError, match="holds nan, but the model takes strings"):
        model.run({"x": ["a", float("nan")]})


def test_a_sparse_tensor_of_strings_is_empty_where_it_has_no_value(device):
    model = graphs.model_from("() => (string[] y) { y = Identity(w) }")
    values, indices = (
        helper.make_tensor("w", TensorProto.STRING, [1], ["a"]),
        helper.make_tensor("", 7, [1], [1]),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert opdock.onnx.load(model, device).run({})["y"].tolist() == ["", "a", ""]
