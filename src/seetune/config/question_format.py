"""The key `format_prompt`: a Jinja template that each question goes through, as in EasyR1."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from seetune.core.folders import require_readable

if TYPE_CHECKING:
    from jinja2 import Template

_PROBE = "seetune-question"


@lru_cache(maxsize=4)
def template_of(text: str) -> "Template":
    """It is sandboxed, since a run's folder may be somebody else's."""
    from jinja2 import StrictUndefined  # only here, since few runs need it
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    return ImmutableSandboxedEnvironment(undefined=StrictUndefined).from_string(text)


def _template_text(given: Any) -> str:
    """Takes a file, or the template itself."""
    from jinja2 import TemplateError

    text = str(given)
    if "{{" not in text:
        require_readable(text, "format_prompt")
    try:
        text = (text if "{{" in text else Path(text).expanduser().read_text("utf-8-sig")).strip()
        has_question = _PROBE in template_of(text).render(content=_PROBE)
    except (OSError, UnicodeError):
        raise ValueError("it is no file of UTF-8 text, and has no {{ content }} for the question") from None
    except (TemplateError, TypeError) as error:
        raise ValueError(f"Jinja cannot fill it ({error}). Its only variable is content") from None
    if not has_question:
        raise ValueError("it leaves the question out. Add {{ content }}")
    return text


QuestionFormat = Annotated[str, BeforeValidator(_template_text)]
