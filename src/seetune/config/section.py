"""The base class of every group of settings."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A group of settings with the same readers. Each field is a key.

    docs/keys.md is made from the docstrings. The first sentence of a section's docstring is its heading there.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )

    def changed(self, *keys: str) -> list[str]:
        """Returns those of the keys whose value is not the default."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]
