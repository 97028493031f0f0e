"""Check an operator's attributes against their annotations."""

import inspect
from collections.abc import Sequence
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from annotated_types import Ge, Gt

from opdock.plugin import ArgumentError, Status


class AttributeRules:
    """The attributes of one operator, which pydantic checks and converts.

    Importing pydantic takes longer than tracing a model does. So it is left out for a built-in operator's
    values that are plainly valid as they are, or once a list is a tuple.
    """

    def __init__(self, op_type: str, parameters: Sequence[inspect.Parameter], *, is_built_in: bool) -> None:
        self._op_type = op_type
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._is_built_in = is_built_in
        # Not a cached_property: before Python 3.12 that has a lock, which a forked child may inherit held.
        self._model: Any = None

    def validated(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """Return every attribute, with the defaults filled in, or raise `ArgumentError`."""
        parameters = self._parameters
        if self._is_built_in and attrs.keys() <= parameters.keys():
            values = {name: attrs.get(name, each.default) for name, each in parameters.items()}
            for name, value in attrs.items():
                if type(value) is list and parameters[name].annotation is not Any:
                    values[name] = tuple(value)
            if all(_is_plainly_valid(values[name], each.annotation) for name, each in parameters.items()):
                return values
        return self._converted(attrs)

    def _converted(self, attrs: dict[str, Any]) -> dict[str, Any]:
        import pydantic

        if self._model is None:
            fields: dict[str, Any] = {
                name: (
                    Any if each.annotation is each.empty else each.annotation,
                    ... if each.default is each.empty else each.default,
                )
                for name, each in self._parameters.items()
            }
            config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
            self._model = pydantic.create_model("Attributes", __config__=config, **fields)
        try:
            return dict(vars(self._model.model_validate(attrs)))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            given = f"is {attrs[name]!r}" if name in attrs else "is missing"
            rule = "there is no such attribute" if name not in self._parameters else first["msg"]
            if first["type"] == "missing" and name in attrs:
                siblings = [each for each in error.errors() if each["loc"][:-1] == first["loc"][:-1]]
                missing = sum(each["type"] == "missing" for each in siblings)
                rule = f"it has too few items; add {missing} more"
            raise ArgumentError(
                f"attribute {name} of {self._op_type} {given}: {rule}. It takes: "
                f"{', '.join(self._parameters) or 'none'}",
                code=Status.INVALID_OPERATOR_CALL,
            ) from None


def _is_plainly_valid(value: Any, annotation: Any) -> bool:
    """Return whether pydantic would surely pass a value on unchanged. False leaves the verdict to it."""
    if annotation is Any or annotation is type(value):
        return value is not inspect.Parameter.empty
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return type(value) is str and value in arguments
    if origin is UnionType:
        return any(_is_plainly_valid(value, each) for each in arguments)
    if origin is Annotated:
        return _is_plainly_valid(value, arguments[0]) and all(
            value >= bound.ge if type(bound) is Ge else type(bound) is Gt and value > bound.gt
            for bound in arguments[1:]
        )
    if origin is tuple and type(value) is tuple:
        items = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return len(items) == len(value) and all(map(_is_plainly_valid, value, items))
    return False
