"""The base class of every group of settings."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A group of settings with the same readers. A field is a key, and its docstring is the text in docs/keys.md."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )
    title: ClassVar[str] = ""
    """The heading in docs/keys.md. If it is empty, the heading is the section's name."""

    def changed(self, *keys: str) -> list[str]:
        """Returns those of the keys whose value is not the default."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]
