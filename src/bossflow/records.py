"""Frozen data that is stored as JSON, and checked when it is read."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from bossflow.errors import BossflowError


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class _Header(BaseModel):
    format: str
    version: PositiveInt


R = TypeVar("R", bound=Record)


def parse_record(kind: type[R], text: str, source: str) -> R:
    """Read a record whose `format` and `version` fields default to the ones that this release writes."""
    name, newest = (kind.model_fields[field].default for field in ("format", "version"))
    try:
        header = _Header.model_validate_json(text)
        if header.format == name and header.version > newest:
            raise BossflowError(
                f"{source} has format version {header.version}; this bossflow reads {newest}. Upgrade it."
            )
        return kind.model_validate_json(text, strict=True)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))[:80]
        raise BossflowError(
            f"{source} is damaged or is not a {name} file ({where + ': ' if where else ''}{first['msg']}). "
            "Restore it, or make it again."
        ) from error
