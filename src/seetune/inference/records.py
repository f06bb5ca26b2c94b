"""The files that keep an evaluation: evaluation.json, and LLaMA-Factory's file of predictions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.paths import name_only
from seetune.config.runs import row_settings
from seetune.config.schema import FETCHING_KEYS, RunConfig
from seetune.core.digests import digest_of
from seetune.core.files import PREDICTIONS_FILE, encoded
from seetune.core.output import OutputFolder
from seetune.core.results import Answer
from seetune.core.source import ModelSource
from seetune.data.corpus import Corpus
from seetune.data.duplicates import SharedPictures, shared_pictures
from seetune.data.known_rows import KnownRows
from seetune.inference.scoring import Scored
from seetune.inference.shuffling import pictures_id
from seetune.inference.thumbnails import thumbnails
from seetune.metrics.functions import own_names
from seetune.metrics.table import REWARD, goodness
from seetune.reporting.evaluations import SPLIT, Evaluation
from seetune.reporting.gallery import shown_places

PROMPT_KEYS = ("default_system", "strip_text", "enable_thinking", "preserve_thinking", "add_special_tokens")


def write_predictions(output: OutputFolder, answers: Mapping[int, Answer]) -> None:
    """Writes a line for each answer, with LLaMA-Factory's three fields and ours after them."""
    lines = ({"prompt": a.prompt, "predict": a.predict, "label": a.label} | asdict(a) for a in answers.values())
    output.write(PREDICTIONS_FILE, encoded("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)))


def answering_settings(config: RunConfig) -> dict[str, Any]:
    """Returns the settings that, with the weights, decide an answer's words."""
    prompt = config.prompt.model_dump(mode="json", include=set(PROMPT_KEYS))
    media = config.media.model_dump(mode="json", exclude=FETCHING_KEYS)
    return prompt | media | config.generation.model_dump(mode="json", exclude={"max_new_tokens", "infer_dtype"})


def rewards_digest(config: RunConfig) -> str:
    """Is equal for settings that give an answer the same rewards, wherever their files lie. It is empty without any."""
    stage = config.stage
    if stage.main_measure != "reward":
        return ""
    settings = stage.model_dump(mode="json", include={*stage.evaluation_keys()} - {*stage.free_keys})
    return digest_of(settings | stage.compared_as())


@dataclass(frozen=True)
class Evaluated:
    """The model that has answered."""

    config: RunConfig
    source: ModelSource
    rows: KnownRows
    changed: Sequence[str] = ()
    """The keys in which it is not the model that its run saved."""
    conditions: str = ""
    """A digest of what else decides the scores of the model and its base, less the rows and `max_new_tokens`."""


def evaluation_of(
    model: Evaluated,
    models: Mapping[str, Scored],
    judgement: Mapping[str, Any],
    corpus: Corpus,
    drawn: bool = False,
    shared: SharedPictures | None = None,
    texts: Sequence[int] = (),
) -> Evaluation:
    """Returns an evaluation as it is stored. Its rows are worst first, and those of the report have their pictures.

    `models` are `tuned` and perhaps `base`. Rows that were `drawn` are only some of the data set's. `texts` are
    rows that have a loss, but no answer.
    """
    config, answers = model.config, {name: scored.answers for name, scored in models.items()}
    scores = {example_id: answer.scores for example_id, answer in answers["tuned"].items()}
    ids = sorted(scores, key=lambda one: (REWARD.name not in scores[one], goodness(scores[one])))
    content = corpus.column("content")[ids]
    trained = np.isin(content, model.rows.trained).tolist()
    shown = set().union(*shown_places([scores[one] for one in ids]))
    rows: list[dict[str, Any]] = []
    for number, example_id in enumerate(ids):
        example = corpus.example(example_id)
        pictures = thumbnails(example, config.media.media_timeout) if number in shown else []
        said = {name: asdict(own[example_id]) for name, own in answers.items() if example_id in own}
        known_by = {"content": f"{content[number]:x}", "pictures_id": pictures_id(example)}
        rows.append(said | {"pictures": pictures, "trained_on": trained[number]} | known_by)
    shared = shared or shared_pictures(corpus, np.array(ids, dtype=np.int64), model.rows.pictures)
    sets = config.eval_sets or config.train_sets
    split = "" if config.eval_sets else SPLIT
    scored = np.array([*ids, *texts], dtype=np.int64)
    source, tuned = model.source.fingerprint(), answers["tuned"]
    places = sorted(
        (tuned[i].dataset, tuned[i].file, tuned[i].row, own) for i, own in zip(ids, content.tolist(), strict=True)
    )
    return {
        "weights": source,
        "settings": answering_settings(config),
        "max_new_tokens": config.generation.max_new_tokens,
        "custom_metric": ",".join(own_names(config.output.custom_metric)),
        **({"rewards": rewards_digest(config)} if REWARD.name in models["tuned"].metrics else {}),
        "conditions": model.conditions and digest_of([model.conditions, source, places]),
        "changed": list(model.changed),
        "drawn": drawn,
        "data": split + ", ".join(name_only(spec.name) for spec in sets),
        "row_settings": row_settings(config.flat()),
        "data_files": digest_of([split, sorted(str(Path(file).resolve()) for spec in sets for file in spec.files)]),
        "rows_digest": digest_of(np.sort(corpus.column("content")[scored]).tolist()),
        "trained_on": model.rows.count_trained(corpus, scored),
        "shared_pictures": list(map(name_only, shared.names)),
        "metrics": {name: one.metrics for name, one in models.items()},
        **({"texts": len(texts)} if texts else {}),
        **judgement,
        "rows": rows,
    }
