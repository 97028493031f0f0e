"""Built-in operators check their attributes as pydantic does, and plain ones do not import it."""

import inspect

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import support

PARAMETERS = {
    str(parameter.annotation): (operator, parameter)
    for operator in (getattr(od.ops, name) for name in od.ops.__all__)
    if isinstance(operator, od.Operator)
    for parameter in operator._definition._attributes
    if all(
        each is parameter or each.default is not inspect.Parameter.empty
        for each in operator._definition._attributes
    )
}
SCALARS = st.sampled_from(
    [None, True, -1, 0, 1, 7, -0.5, 0.0, 2.0, float("nan"), "1", "none", "NHWC", "edge"]
)
VALUES = SCALARS | st.lists(SCALARS, max_size=4).map(tuple) | st.lists(st.integers(-1, 2), max_size=4)


@pytest.mark.parametrize("annotation", PARAMETERS)
@given(value=VALUES)
def test_an_attribute_is_taken_converted_or_refused_as_pydantic_would(annotation, value):
    operator, parameter = PARAMETERS[annotation]
    try:
        wanted = repr(pydantic.TypeAdapter(parameter.annotation).validate_python(value))
    except pydantic.ValidationError:
        wanted = "refused"
    try:
        inputs = [object()] * max(len(operator._definition.input_names), 1)
        got = repr(operator._definition.bind(inputs, {parameter.name: value})[1][parameter.name])
    except od.ArgumentError:
        got = "refused"
    assert got == wanted


def test_plain_attributes_need_no_pydantic():
    program = (
        "import sys, opdock as od; od.ops.softmax.formula([1.0], axis=0); print('pydantic' in sys.modules)"
    )
    assert support.output_of("-c", program) == "False\n"
