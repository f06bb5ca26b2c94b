"""The YAML is stored in the run's folder, so it may name a secret's variable but not hold the secret."""

import re
from collections.abc import Iterator
from typing import Any

from seetune.reporting.words import _
from seetune.server.ui.train.remarks import Remark
from seetune.server.ui.yaml_text import entries, written_in

_SECRET_NAME = re.compile(
    r"(api_?key|secret|secret_access_key|password|webhook_url|(access|auth|api|hf|hub|lab)_token)$"
)
_FROM_A_VARIABLE = re.compile(r"\$\{oc\.env:\w+(, ?null)?\}")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_VARIABLES = {"hf_hub_token": "HF_TOKEN", "hub_token": "HF_TOKEN", "ms_hub_token": "MODELSCOPE_API_TOKEN"}


def secrets_in(draft: str) -> list[Remark]:
    """No remark repeats its secret."""
    found, lines = [], {entry.key: entry.line for entry in entries(draft)}
    for key, value in written_in(draft).items():
        for name in _written_out(key, value):
            variable = _VARIABLES.get(name, name.upper())
            text = _(
                "{key} would be stored with the run. Write `{form}` as its value, and set {variable} before you start "
                "seetune ui.",
                key=name,
                form=f"${{oc.env:{variable}}}",
                variable=variable,
            )
            found.append(Remark(text, key=key, line=lines.get(key, 0)))
    if not found and (token := _HUB_TOKEN.search(draft)):  # as in a comment
        text = _("This line holds a hub token, which would be stored with the run. Put it into HF_TOKEN instead.")
        found.append(Remark(text, line=draft.count("\n", 0, token.start()) + 1))
    return found


def _written_out(name: object, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for inner, own in value.items():
            yield from _written_out(inner, own)
    elif _SECRET_NAME.search(str(name).lower()) and value and not _FROM_A_VARIABLE.fullmatch(str(value)):
        yield str(name)
