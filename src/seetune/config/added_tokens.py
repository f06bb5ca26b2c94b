"""The tokens that an adapter's run added. The base's tokenizer lacks them, so a run that goes on adds them again."""

from pathlib import Path

from seetune.config.model_record import read_record
from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError

_KEYS = ("add_tokens", "add_special_tokens")


def with_earlier_tokens(config: RunConfig) -> RunConfig:
    """Adds the tokens of the adapter that is continued. They come first, in the order of its embedding's rows."""
    model, settings = config.model, config.prompt
    if not (config.output.do_train and model.adapter_name_or_path):
        return config
    folder = Path(model.adapter_name_or_path[-1], model.adapter_folder or "").expanduser()
    record = read_record(folder) if folder.is_dir() else None
    stored = record.settings if record else {}
    plain, special = (tuple(stored.get(key) or ()) for key in _KEYS)
    earlier = {*plain, *special}
    resized = bool(stored.get("resize_vocab"))
    if not (earlier or resized):
        return config
    new_plain, new_special = (tuple(one for one in getattr(settings, key) if one not in earlier) for key in _KEYS)
    if special and new_plain:
        raise ConfigError(
            f"add_tokens: {new_plain[0]} would take the row of {special[0]}, which {folder} has added. List it under "
            "add_special_tokens, or export that adapter and train the export."
        )
    changed = config.with_changes(
        add_tokens=plain + new_plain,
        add_special_tokens=special + new_special,
        resize_vocab=resized or settings.resize_vocab,
    )
    # A key that was not given stays unset, so that a resumed run keeps the value that it began with.
    changed.prompt.model_fields_set.intersection_update(settings.model_fields_set)
    return changed
