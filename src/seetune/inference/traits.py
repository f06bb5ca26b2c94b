"""What a run's rows were like, as far as `chat` and `export` must know it and no setting tells."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.model_record import ModelRecord, read_record
from seetune.config.runs import OpenedRun
from seetune.config.schema import RunConfig
from seetune.data.corpus import Corpus
from seetune.families.base import Family

ROWS_LOOKED_AT = 1000


def traits_of(corpus: Corpus, family: Family, earlier: Sequence[Path]) -> dict[str, int]:
    """Returns the traits of the training rows, which run.json keeps.

    `earlier` are the folders of the models that the run goes on from.
    """
    ids = np.unique(corpus.train)
    drawn = np.random.default_rng(0).permutation(ids)[:ROWS_LOOKED_AT].tolist()
    sequences = (corpus.example(example_id).sequences[0] for example_id in drawn)
    answers = (family.renderer.text_of(one.input_ids[one.answer_start :].tolist()).strip() for one in sequences)
    room = corpus.config.stage.reserved_tokens  # a solution's thought is not learned, and its length does not count
    lengths = corpus.column("answer_start") + room if room else corpus.column("length")
    records = filter(None, map(read_record, earlier))
    return {
        "video": bool(corpus.column("videos")[ids].any()) or any(map(saw_video, records)),
        "always_thinks": not room and all(family.renderer.without_thought(answer) != answer for answer in answers),
        "longest_row": int(lengths[ids].max(initial=0)),
    }


def _traits(record: ModelRecord | None) -> dict[str, Any]:
    return record.run.get("traits", {}) if record else {}


def saw_video(record: ModelRecord | None, unknown: bool = True) -> bool:
    """Whether the model was trained on video. If nothing says, it may have been, and `unknown` is returned."""
    return _traits(record).get("video", unknown)


def longest_row(record: ModelRecord | None) -> int | None:
    """Returns the tokens of the longest training row, if the record has them."""
    return _traits(record).get("longest_row")


def with_trained_thinking(run: OpenedRun) -> RunConfig:
    """Returns the run's settings, with an unset `enable_thinking` switched on if every training answer thought."""
    if run.config.prompt.enable_thinking is None and _traits(run.record).get("always_thinks"):
        return run.config.with_changes(enable_thinking=True)
    return run.config
