"""The files that keep an evaluation: evaluation.json, and LLaMA-Factory's file of predictions."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.paths import name_only
from seetune.config.schema import FETCHING_KEYS, RunConfig
from seetune.core.digests import digest_of
from seetune.core.errors import BadRow
from seetune.core.example import Example
from seetune.core.files import PREDICTIONS_FILE, encoded
from seetune.core.output import OutputFolder
from seetune.core.results import Answer
from seetune.core.source import ModelSource
from seetune.data.batching.collation import decode
from seetune.data.corpus import Corpus
from seetune.data.duplicates import SharedPictures, shared_pictures
from seetune.data.known_rows import KnownRows
from seetune.inference.scoring import Scored
from seetune.metrics.custom import own_names
from seetune.metrics.table import goodness
from seetune.reporting.evaluations import add_evaluation

PROMPT_KEYS = ("default_system", "strip_text", "enable_thinking", "preserve_thinking", "add_special_tokens")
PICTURED_ROWS = 50
PICTURES_PER_ROW = 4
PICTURE_SIDE = 320


def write_predictions(output: OutputFolder, answers: Mapping[int, Answer]) -> None:
    """Writes a line for each answer, with LLaMA-Factory's three fields and ours after them."""
    lines = ({"prompt": a.prompt, "predict": a.predict, "label": a.label} | asdict(a) for a in answers.values())
    output.write(PREDICTIONS_FILE, encoded("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)))


def answering_settings(config: RunConfig) -> dict[str, Any]:
    """Returns the settings that, with the weights, decide an answer's words."""
    prompt = config.prompt.model_dump(mode="json", include=set(PROMPT_KEYS))
    media = config.media.model_dump(mode="json", exclude=FETCHING_KEYS)
    return prompt | media | config.generation.model_dump(mode="json", exclude={"max_new_tokens", "infer_dtype"})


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


def write_evaluation(
    output: OutputFolder,
    model: Evaluated,
    models: Mapping[str, Scored],
    judgement: Mapping[str, Any],
    corpus: Corpus,
    drawn: bool = False,
    shared: SharedPictures | None = None,
) -> None:
    """Adds an evaluation to the folder. Its rows are worst first, and the first ones have their pictures.

    `models` are `tuned` and perhaps `base`. Rows that were `drawn` are only some of the data set's.
    """
    config, answers = model.config, {name: scored.answers for name, scored in models.items()}
    ids = sorted(answers["tuned"], key=lambda example_id: goodness(answers["tuned"][example_id].scores))
    content = corpus.column("content")[ids]
    trained = np.isin(content, model.rows.trained).tolist()
    rows: list[dict[str, Any]] = []
    for number, example_id in enumerate(ids):
        pictures = _thumbnails(corpus.example(example_id), config.media.media_timeout) if number < PICTURED_ROWS else []
        said = {name: asdict(own[example_id]) for name, own in answers.items() if example_id in own}
        rows.append(said | {"pictures": pictures, "trained_on": trained[number], "content": f"{content[number]:x}"})
    shared = shared or shared_pictures(corpus, np.array(ids, dtype=np.int64), model.rows.pictures)
    sets = config.eval_sets or config.train_sets
    split = "" if config.eval_sets else "val_size of "
    source, tuned = model.source.fingerprint(), answers["tuned"]
    places = sorted(
        (tuned[i].dataset, tuned[i].file, tuned[i].row, own) for i, own in zip(ids, content.tolist(), strict=True)
    )
    evaluation = {
        "weights": source,
        "settings": answering_settings(config),
        "max_new_tokens": config.generation.max_new_tokens,
        "custom_metric": ",".join(own_names(config.output.custom_metric)),
        "conditions": model.conditions and digest_of([model.conditions, source, places]),
        "changed": list(model.changed),
        "drawn": drawn,
        "data": split + ", ".join(name_only(spec.name) for spec in sets),
        "data_files": digest_of([split, sorted(str(Path(file).resolve()) for spec in sets for file in spec.files)]),
        "rows_digest": digest_of(np.sort(content).tolist()),
        "trained_on": model.rows.count_trained(corpus, np.array(ids, dtype=np.int64)),
        "shared_pictures": list(map(name_only, shared.names)),
        "metrics": {name: scored.metrics for name, scored in models.items()},
        **judgement,
        "rows": rows,
    }
    add_evaluation(output, evaluation)


def _thumbnails(example: Example, timeout: float) -> list[str]:
    """Returns JPEG files in base64. A video has its first, middle and last frame."""
    pictures = []
    for media in example.sequences[0].media[:PICTURES_PER_ROW]:
        with suppress(BadRow):
            frames = decode(media, timeout)
            for number in sorted({0, len(frames) // 2, len(frames) - 1}):
                frames[number].thumbnail((PICTURE_SIDE, PICTURE_SIDE))
                file = io.BytesIO()
                frames[number].save(file, "JPEG", quality=85)
                pictures.append(base64.b64encode(file.getvalue()).decode())
    return pictures[:PICTURES_PER_ROW]
