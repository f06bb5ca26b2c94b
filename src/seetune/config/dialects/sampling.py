"""`temperature`, `top_p` and `top_k` in a training file, where other tools mean the samples that are learned from."""

from seetune.config.schema import RunConfig
from seetune.config.stages.base import RolloutKeys
from seetune.core.errors import ConfigError
from seetune.core.events import Note

WHOLE_VOCABULARY = {"top_p": 1, "top_k": 0}
"""The values with which no token is left out."""
WHY_UNCUT = "completions are sampled from all tokens, because the loss uses their probabilities among all tokens"
_ONLY_FOR_ANSWERS = ("json_schema", "repetition_penalty", "num_beams", "max_new_tokens")


def with_rollout_keys(config: RunConfig) -> tuple[RunConfig, list[Note]]:
    """Gives those keys to a stage that samples. Evaluation keeps them only with `do_sample: true`."""
    stage, generation = config.stage, config.generation
    if not isinstance(stage, RolloutKeys):
        return config, []
    config, notes = _with_temperature(config, stage)
    if not config.stage.completion_tokens:
        return config, notes
    cuts = [
        f"{key}: {value} is refused with stage: {config.stage.name}: {WHY_UNCUT}. Remove the key; a lower temperature "
        "also makes rare tokens rarer."
        for key, uncut in WHOLE_VOCABULARY.items()
        if (value := getattr(generation, key)) not in (None, uncut)
    ]
    if cuts:
        raise ConfigError("\n".join(cuts))
    if not generation.do_sample:
        config = config.with_changes(**dict.fromkeys(WHOLE_VOCABULARY))
    as_in_training = "max_new_tokens" if generation.max_new_tokens == stage.max_completion_length else ""
    if given := [key for key in config.changed(*_ONLY_FOR_ANSWERS) if key != as_in_training]:
        text = "only for evaluation. Training samples with temperature and max_completion_length alone."
        notes.append(Note(f"{', '.join(given)}: {text}"))
    if config.stage.main_measure != "loss":
        if "metric_for_best_model" not in config.output.model_fields_set:
            config = config.with_changes(metric_for_best_model=config.stage.main_measure)
        if "max_new_tokens" not in generation.model_fields_set:  # a longer answer has never had a reward
            config = config.with_changes(max_new_tokens=stage.max_completion_length)
    return config, notes


def _with_temperature(config: RunConfig, stage: RolloutKeys) -> tuple[RunConfig, list[Note]]:
    temperature, own = config.generation.temperature, stage.rollout_temperature
    if temperature is None:
        return config, []
    if temperature == 0:
        raise ConfigError(
            f"temperature: 0 is refused with stage: {config.stage.name}, where it is the temperature of training and "
            "must be above 0. Remove the key; evaluation is greedy without it."
        )
    differs = "rollout_temperature" in stage.model_fields_set and own != temperature
    if config.generation.do_sample and differs:
        return config, [Note(f"temperature: only for evaluation, since rollout_temperature is {own:g}.")]
    if differs and stage.changed("rollout_temperature"):
        raise ConfigError(
            f"temperature: {temperature:g} sets rollout_temperature, which is {own:g}. Keep one of them, or add "
            "do_sample: true to evaluate at this temperature."
        )
    notes = [Note(f"temperature: {temperature:g} replaces rollout_temperature: {own:g}.")] if differs else []
    kept = temperature if config.generation.do_sample else None
    return config.with_changes(rollout_temperature=temperature, temperature=kept), notes
