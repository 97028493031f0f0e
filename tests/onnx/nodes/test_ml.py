"""The nodes of ai.onnx.ml that prepare features, and its linear models and support vector machines."""

import numpy as np
import onnx.parser
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support.nodes import Form, assert_agrees, node_test, shapes, tensors

ML = "ai.onnx.ml."
WITH_STRINGS = "float32", "float64", "int64", "int32", "int16", "object"
TRANSFORMS = st.sampled_from([None, "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
EXAMPLES = shapes(2, 2, min_side=1)


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref", fallback="allow") as opened:
        yield opened


def floats(count):
    """Lists for attributes, with neither ties nor zeros."""
    return tensors(np.float32, [count], kinds=["ordinary"]).map(lambda array: (array / 2).tolist())


def labels(draw, count, integers="classlabels_ints"):
    if draw(st.booleans()):
        return {"classlabels_strings": ["café", "b", "", "d"][:count]}
    return {integers: [7, -2, 0, 1][:count]}


@node_test(ML + "Scaler")
def test_scaler(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 2, min_side=1)))
    count = draw(st.sampled_from([1, x.shape[-1]]))
    return form.node(x, offset=draw(floats(count)), scale=draw(floats(count)))


@node_test(ML + "Imputer")
def test_imputer(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 2, min_side=1), kinds=["ties", "extreme"]))
    kind, choices = ("float", [1.0, np.nan]) if form.dtype.kind == "f" else ("int64", [1, -1])
    replaced = draw(st.sampled_from([0 * choices[0], *choices]))
    values = np.arange(5, 5 + draw(st.sampled_from([1, x.shape[-1]])), dtype=form.dtype)
    wanted = np.where((x == replaced) | ((x != x) & np.isnan(replaced)), values, x)
    attrs = {f"replaced_value_{kind}": replaced, f"imputed_value_{kind}s": values.tolist()}
    return form.node(x, **attrs).giving(wanted)


@node_test(ML + "Binarizer")
def test_binarizer(draw, form):
    x, threshold = draw(tensors(form.dtype, shapes())), draw(st.sampled_from([None, 0.5, -1.0]))
    return form.node(x, threshold=threshold).giving(np.where(x <= (threshold or 0), 0, 1).astype(x.dtype))


@node_test(ML + "Normalizer")
def test_normalizer(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 2, min_side=1)))
    return form.node(x, norm=draw(st.sampled_from(["MAX", "L1", "L2"])))


@node_test(ML + "ArrayFeatureExtractor", dtypes=WITH_STRINGS)
def test_array_feature_extractor(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 3, min_side=1)))
    return form.node(x, np.asarray(draw(tensors(np.int64, shapes(0, 2, min_side=1))) % x.shape[-1]))


@node_test(ML + "FeatureVectorizer")
def test_feature_vectorizer(draw, form):
    rows, widths = (
        draw(st.sampled_from([(), (1,), (3,)])),
        draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)),
    )
    inputs = [
        draw(tensors(form.dtype, (*rows, draw(st.just(width) | st.integers(1, 4))))) for width in widths
    ]
    return form.node(*inputs, inputdimensions=widths)


@node_test(ML + "CategoryMapper", ML + "LabelEncoder", dtypes=WITH_STRINGS, opsets=[1])
def test_between_strings_and_integers(draw, form):
    x, strings = draw(tensors(form.dtype, shapes())), ["café", "", "a"]
    tables = {"cats_strings": strings, "cats_int64s": [2, -1, 0]}
    default = {"default_int64": 42} if form.dtype == object else {"default_string": "other"}
    return form.node(x, **(tables if form.has("cats_strings") else {"classes_strings": strings}), **default)


@node_test(ML + "LabelEncoder", dtypes=WITH_STRINGS, opsets=[2, 4], examples=3)
def test_label_encoder(draw, form):
    kinds = {"float32": "float", "int64": "int64", "object": "string"}
    x = draw(tensors(form.dtype, shapes(), kinds=["ties", "extreme"]))
    keys = np.append(draw(tensors(form.dtype, [3], kinds=["ties"])), x.ravel()[:2])
    values = draw(
        tensors(draw(st.sampled_from(WITH_STRINGS if form.opset > 2 else list(kinds))), [len(keys) + 1])
    )
    attrs, kind = {}, kinds.get(values.dtype.name)
    is_tensor = form.opset > 2 and (not kind or keys.dtype.name not in kinds or draw(st.booleans()))
    for name, array in ("keys", keys), ("values", values[1:]):
        attrs |= (
            {f"{name}_tensor": array} if is_tensor else {f"{name}_{kinds[array.dtype.name]}s": array.tolist()}
        )
    default = {"O": "_Unused", "f": 0}.get(values.dtype.kind, -1)
    if draw(st.booleans()):
        default = values.tolist()[0]
        attrs |= {"default_tensor": values[:1]} if is_tensor else {f"default_{kind}": default}
    wanted = np.full(x.shape, default, values.dtype)
    for key, value in zip(keys, values[1:], strict=True):
        wanted[(x == key) | ((x != x) & (key != key))] = value
    is_plain = len(set(keys)) == len(keys) and (form.opset > 2 or (keys == keys).all())
    departure = None if is_plain else "it takes the first of equal keys, and finds no NaN in opset 2"
    if form.dtype == np.float64 and values.dtype.name not in ("float64", "int64", "object"):
        departure = "it has no kernel for these dtypes"
    return form.node(x, **attrs).giving(wanted, unlike_runtime=departure)


@node_test(ML + "OneHotEncoder", dtypes=WITH_STRINGS)
def test_one_hot_encoder(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1)))
    name, categories = (
        ("cats_strings", ["café", "", "a"]) if x.dtype == object else ("cats_int64s", [1, -2, 0])
    )
    wanted = np.stack([(x if x.dtype == object else x.astype(int)) == each for each in categories], -1)
    return form.node(x, zeros=draw(st.sampled_from([None, 1])), **{name: categories}).giving(
        np.float32(wanted)
    )


@node_test(ML + "ZipMap", opsets=[1])
def test_zip_map(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 2, min_side=1, max_side=4)))
    return form.node(x, **labels(draw, x.shape[-1], "classlabels_int64s"))


@node_test(ML + "LinearRegressor")
def test_linear_regressor(draw, form):
    x, targets = draw(tensors(form.dtype, EXAMPLES)), draw(st.integers(1, 3))
    coefficients, intercepts = draw(floats(targets * x.shape[1])), draw(st.none() | floats(targets))
    transform = draw(TRANSFORMS) if targets > 1 and x.dtype == np.float32 else None
    node = form.node(
        x, coefficients=coefficients, intercepts=intercepts, targets=targets, post_transform=transform
    ).with_scale(10)
    if transform:
        return node
    wanted = np.einsum("ef,tf->et", x, np.reshape(coefficients, (targets, -1))) + (intercepts or 0)
    return node.giving(wanted.astype(np.float32))


@node_test(ML + "LinearClassifier", examples=2)
def test_linear_classifier(draw, form):
    x, rows = draw(tensors(form.dtype, shapes(1, 2, min_side=1))), draw(st.integers(1, 4))
    return form.node(
        x,
        outputs=2,
        coefficients=draw(floats(rows * x.shape[-1])),
        intercepts=draw(floats(rows)),
        multi_class=draw(st.sampled_from([None, 0, 1])),
        post_transform=draw(TRANSFORMS) if rows > 1 else None,
        **labels(draw, max(rows, 2)),
    ).with_scale(10)


def kernel(draw, vectors, features):
    return {
        "kernel_type": draw(st.sampled_from(["LINEAR", "POLY", "RBF", "SIGMOID"])),
        "kernel_params": [0.0625, draw(st.sampled_from([0.0, 0.5])), draw(st.sampled_from([2.0, 3.0]))],
        "support_vectors": draw(floats(vectors * features)),
    }


@node_test(ML + "SVMRegressor", dtypes=["float32", "float64"], examples=2)
def test_svm_regressor(draw, form):
    x, vectors = draw(tensors(form.dtype, EXAMPLES)), draw(st.integers(0, 4))
    return form.node(
        x,
        n_supports=vectors,
        coefficients=draw(floats(vectors or x.shape[1])),
        rho=[0.3],
        one_class=draw(st.sampled_from([None, 0, 1])),
        **kernel(draw, max(vectors, 1), x.shape[1]),
    ).with_scale(10)


@node_test(ML + "SVMClassifier", examples=3)
def test_svm_classifier(draw, form):
    x, sizes = draw(tensors(form.dtype, EXAMPLES)), draw(st.lists(st.integers(1, 3), min_size=2, max_size=4))
    classes, pairs = len(sizes), len(sizes) * (len(sizes) - 1) // 2
    attrs = labels(draw, classes) | kernel(draw, sum(sizes), x.shape[1])
    if classes > 2 and draw(st.integers(0, 4)) == 4:
        attrs |= {"coefficients": draw(floats(classes * x.shape[1])), "rho": [0.3], "support_vectors": None}
        return form.node(x, outputs=2, post_transform=draw(TRANSFORMS), **attrs).with_scale(10)
    if draw(st.booleans()):
        attrs |= {"prob_a": draw(floats(pairs)), "prob_b": draw(floats(pairs))}
    elif classes > 2:
        attrs["post_transform"] = draw(TRANSFORMS)
    attrs |= {"coefficients": draw(floats((classes - 1) * sum(sizes))), "rho": draw(floats(pairs))}
    return form.node(x, outputs=2, vectors_per_class=sizes, **attrs).with_scale(10)


@pytest.mark.parametrize(
    ("op_type", "x", "attrs", "wanted"),
    [
        ("LinearRegressor", np.float32([[3, 4]]), {"coefficients": [1.0, 2.0]}, [[11]]),
        (
            "LinearRegressor",
            np.float32([[0]]),
            {"coefficients": [1.0], "post_transform": "LOGISTIC"},
            [[0.5]],
        ),
        (
            "LinearRegressor",
            np.float32([[0.975], [0.5], [0], [2]]),
            {"coefficients": [1.0], "post_transform": "PROBIT"},
            [[1.959964], [0], [-np.inf], [np.nan]],
        ),
        (
            "LabelEncoder",
            np.float32([1, np.nan]),
            {"keys_floats": [1.0, np.nan], "values_floats": [5.0, 6.0], "default_float": -1.0},
            [5, 6],
        ),
        ("OneHotEncoder", np.float32([1.5, 2]), {"cats_int64s": [1, 2]}, [[1, 0], [0, 1]]),
        ("Scaler", np.int64([1, 2]), {"offset": [0.5], "scale": [0.5]}, [0.25, 0.75]),
        ("Normalizer", np.float32([3e30, 4e30]), {"norm": "L2"}, [0.6, 0.8]),
        ("Normalizer", np.float32([2, -4]), {}, [1, -2]),
    ],
)
def test_known_values(device, op_type, x, attrs, wanted):
    node = Form(ML + op_type, 4, x.dtype).node(x, **attrs)
    assert assert_agrees(device, node.giving(np.float32(wanted), unlike_runtime="it is no oracle for some"))


def test_one_row_of_coefficients_gives_both_probabilities(device):
    x, attrs = (
        np.float32([[np.log(3)], [-np.log(4)]]),
        {"classlabels_ints": [5, 6], "post_transform": "LOGISTIC"},
    )
    node = Form(ML + "LinearClassifier", 1, x.dtype).node(x, outputs=2, coefficients=[1.0], **attrs)
    wanted = np.int64([6, 5]), np.float32([[0.25, 0.75], [0.8, 0.2]])
    assert assert_agrees(device, node.giving(*wanted, unlike_runtime="it does not transform a single score"))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("OneHotEncoder<cats_int64s=[1], zeros=0>", "no category 2.0"),
        ("LinearRegressor<coefficients=[1.0,2.0,3.0]>", "as many features as the model was trained on"),
        ("SVMRegressor<coefficients=[1.0,2.0]>", "lacks the attribute rho"),
        ("Scaler<scale=[1.0,2.0,3.0]>", "one for each feature"),
        ('LabelEncoder<keys_strings=["a"], values_int64s=[1]>', "keys are strings"),
    ],
)
def test_an_input_that_does_not_suit_the_model_is_refused(device, node, message):
    header = '<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 4]>'
    proto = onnx.parser.parse_model(f"{header} g (float[1,2] x) => (float[] y) {{ y = {ML}{node}(x) }}")
    with pytest.raises(od.Error, match=message):
        opdock.onnx.load(proto, device).run({"x": [[1, 2]]})
