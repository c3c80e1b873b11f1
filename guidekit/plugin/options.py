"""Classes whose typed fields are options: parsing, validation and listings come from the fields."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, Self, dataclass_transform

from guidekit.plugin import values
from guidekit.support.errors import GuidekitError, brief, listing


def option(
    default: Any,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    by_process: Mapping[str, Any] | None = None,
    by_option: Mapping[str, Any] | None = None,
) -> Any:
    """Declare an option: its default, or `...` for none; its help; and inclusive bounds.

    `by_process` gives other defaults, as in `{"masked": 2.0}`. Failing that, `by_option` does,
    as in `{"space=logits": 1.5}`. The uniform process has the masked defaults, unless it is named.
    """
    metadata: dict[str, Any] = {"help": help, "low": low, "high": high}
    metadata |= {"by_process": dict(by_process or {}), "by_option": dict(by_option or {})}
    default = dataclasses.MISSING if default is ... else default
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(kw_only_default=True, eq_default=False)
class Options:
    """Subclasses become dataclasses that check their fields, and accept them as text."""

    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True, eq=False)

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            try:
                value = values.convert(given, kinds[field.name])
                values.check_bounds(value, field.metadata.get("low"), field.metadata.get("high"))
            except (ValueError, OverflowError):
                expected = self.describe()[field.name]["type"]
                raise GuidekitError(
                    f"{field.name} must be {expected}, not {brief(given)}"
                ) from None
            setattr(self, field.name, value)
        self.validate()

    def validate(self) -> None:
        """Raise `GuidekitError` for options that do not go together."""

    @classmethod
    def create(cls, given: Mapping[str, Any], where: str) -> Self:
        """Build from a user's values. Errors begin with `where`."""
        known = cls.describe()
        try:
            if unknown := [key for key in given if key not in known]:
                raise GuidekitError(f"no option {brief(unknown[0])}; options: {listing(known)}")
            for key, about in known.items():
                if "default" not in about and key not in given:
                    meaning = about["help"] or about["type"]
                    raise GuidekitError(f"the option {key} is needed: {meaning}")
            return cls(**given)
        except GuidekitError as error:
            raise GuidekitError(f"{where}: {error}") from None

    @classmethod
    def describe(cls) -> dict[str, dict[str, Any]]:
        """Each option's type in words, its help text, and its defaults."""
        described, kinds = {}, typing.get_type_hints(cls)
        for field in dataclasses.fields(cls):
            bounds = values.bounds_in_words(field.metadata.get("low"), field.metadata.get("high"))
            about: dict[str, Any] = {
                "type": values.type_in_words(kinds[field.name]) + bounds,
                "help": field.metadata.get("help", ""),
            }
            if field.default is not dataclasses.MISSING:
                about["default"] = field.default
            for table in ("by_process", "by_option"):
                if field.metadata.get(table):
                    about[table] = field.metadata[table]
            described[field.name] = about
        return described

    def values(self) -> dict[str, Any]:
        """The options by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
