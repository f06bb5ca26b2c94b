"""A chat template without roles, for a base model that is pre-trained and has no template to frame turns with."""

from typing import Any

from seetune.core.errors import ConfigError, model_error
from seetune.core.events import Note, Reporter
from seetune.families.chat.calling import own_source_of, own_template_of
from seetune.families.chat.processors import fixed_prompt_of
from seetune.families.chat.template import probe_framing

SIGN = "{# Plain text without roles, as in pre-training. #}"


def prepare_for_texts(processor: Any, model_config: Any, report: Reporter) -> None:
    """Gives the processor that template if it needs one. `chat` and `export` then work, and continue a text."""
    fixed = fixed_prompt_of(processor)
    if fixed and fixed.sees_itself:
        raise ConfigError("This model sees a whole prompt at once, so it cannot learn plain texts. Use stage: sft.")
    try:
        probe_framing(own_template_of(processor), processor.tokenizer.bos_token or "")
    except ConfigError:
        processor.chat_template = processor.tokenizer.chat_template = _plain(processor, model_config)
        report(Note("The model has no chat template with roles. It gets one that only continues the given text."))


def require_roles(processor: Any) -> None:
    """Refuses to tune on conversations with the template that an earlier run has left."""
    if SIGN in (own_source_of(processor) or ""):
        raise model_error(
            "the model was pre-trained without a chat template, so nothing would set a question apart from its answer. "
            "Copy chat_template.jinja from the family's Instruct model into its folder."
        )


def _plain(processor: Any, model_config: Any) -> str:
    tokenizer = processor.tokenizer
    marks = (getattr(model_config, f"vision_{side}_token_id", None) for side in ("start", "end"))
    before, after = ("" if mark is None else tokenizer.convert_ids_to_tokens(mark) for mark in marks)
    tokens = {kind: getattr(processor, f"{kind}_token", None) for kind in ("image", "video")}
    slots = {kind: f"{before}{token}{after}" for kind, token in tokens.items() if token}
    start = tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""
    return (
        SIGN + "{{ " + repr(start) + " }}{% for turn in messages %}"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        "{{ part.text if part.type == 'text' else " + repr(slots) + ".get(part.type, '') }}{% endfor %}{% endif %}"
        "{{ eos_token if turn.role == 'assistant' else '' }}{% endfor %}"
    )  # fmt: skip
