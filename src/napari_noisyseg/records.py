"""Records that are stored as JSON. Their keys belong to a file format, and never follow a renamed field."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


def declare_stored_keys(*unchanged: str, **renamed: str) -> ConfigDict:
    """Return a model configuration in which a field without a declared key is an error.

    Args:
        *unchanged: Fields that are stored under their own name.
        **renamed: The stored key of each other field.
    """
    keys: Mapping[str, str] = {name: name for name in unchanged} | renamed
    return ConfigDict(alias_generator=keys.__getitem__)


class StoredRecord(BaseModel):
    """A subclass sets `model_config = declare_stored_keys(...)`."""

    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True)

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Unlike `model_copy`, it raises `TypeError` for an unknown field."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {unknown.pop()!r}.")
        return self.model_copy(update=changes)
