"""Define the base of the JSON models. Import this module late, since pydantic is slow to import."""

from typing import Any, Self

import pydantic
from pydantic.alias_generators import to_camel

from opdock.plugin import PackageError, Status

SHOWN_CHARACTERS = 60


class Record(pydantic.BaseModel):
    """A JSON object with keys in camel case. Unknown keys are ignored."""

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel, populate_by_name=True, defer_build=True, ser_json_inf_nan="strings"
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, document: Any) -> Any:
        if isinstance(document, dict) and None in document.values():
            return {key: value for key, value in document.items() if value is not None}
        return document

    @classmethod
    def of(cls, document: Any, origin: str) -> Self:
        """Validate parsed JSON, or raise a `PackageError` that names `origin` and the first bad field."""
        try:
            return cls.model_validate(document)
        except pydantic.ValidationError as error:
            first = error.errors(include_url=False)[0]
            place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
            found = (
                "is missing"
                if first["type"] == "missing"
                else f"is {first['input']!r:.{SHOWN_CHARACTERS}}: {first['msg']}"
            )
            raise PackageError(
                f"in {origin}, {place.lstrip('.') or 'the top level'} {found}; mend it, or build it again",
                code=Status.JSON_VALUE_MISSING,
            ) from None

    @classmethod
    def each_of(cls, document: Any, origin: str) -> dict[str, Self]:
        """Validate a JSON object of records by name. A value that is no object is ignored."""
        if not isinstance(document, dict):
            raise PackageError(
                f"in {origin}, the top level is not an object; mend it, or build it again",
                code=Status.JSON_VALUE_MISSING,
            )
        return {
            name: cls.of(item, f"{name} of {origin}")
            for name, item in document.items()
            if isinstance(item, dict)
        }

    def to_json(self) -> bytes:
        return self.model_dump_json(by_alias=True, exclude_unset=True, indent=1).encode() + b"\n"
