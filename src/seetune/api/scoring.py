"""Generated answers as metrics, and as the files that keep them."""

import base64
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seetune.config.schema import OutputSettings, RunConfig
from seetune.core.answers import Answer
from seetune.core.errors import BadRow
from seetune.core.files import EVALUATION_FILE, FORMAT_VERSION, weights_stamp, write_json, write_text
from seetune.core.protocols import Family, Runner
from seetune.core.sample import Sample
from seetune.data.collation import decode
from seetune.inference.answering import Answerer
from seetune.inference.generation import Generator
from seetune.inference.metrics import GENERATED, Metric
from seetune.training.feed import Feed

PICTURED_ROWS = 50
PICTURES_PER_ROW = 4
PICTURE_SIDE = 320


def answerer_of(runner: Runner, family: Family, feed: Feed, config: RunConfig, custom: dict[str, Metric]) -> Answerer:
    generator = Generator(runner, family, config.generation, feed.ranks.device)
    return Answerer(generator, feed.corpus, config, feed.ranks, feed.report, feed.handle, custom)


def generated_names(output: OutputSettings) -> tuple[str, ...]:
    return (*GENERATED, *([output.custom_metric.rpartition(":")[2]] if output.custom_metric else []))


def write_predictions(folder: Path, answers: Mapping[int, Answer]) -> None:
    """LLaMA-Factory's three fields, and ours after them."""
    lines = ({"prompt": a.prompt, "predict": a.predict, "label": a.label} | asdict(a) for a in answers.values())
    write_text(folder / "generated_predictions.jsonl", "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in lines))


def write_evaluation(
    folder: Path,
    metrics: dict[str, dict[str, float]],
    answers: dict[str, dict[int, Answer]],
    feed: Feed,
    timeout: float,
) -> None:
    """Both are by model, `base` and `tuned`. The rows are worst first, and the first ones have their pictures."""

    def goodness(sample_id: int) -> tuple[float, ...]:
        scores = answers["tuned"][sample_id].scores
        return scores.get("box_iou", scores["rouge-l"] / 100), scores["exact_match"], -scores["cer"]

    rows: list[dict[str, Any]] = []
    for sample_id in sorted(answers["tuned"], key=goodness):
        pictures = _thumbnails(feed.corpus.sample(sample_id), timeout) if len(rows) < PICTURED_ROWS else []
        said = {model: asdict(own[sample_id]) for model, own in answers.items() if sample_id in own}
        rows.append(said | {"pictures": pictures})
    stored = {"format_version": FORMAT_VERSION, "weights": weights_stamp(folder), "metrics": metrics, "rows": rows}
    write_json(folder / EVALUATION_FILE, stored)


def _thumbnails(sample: Sample, timeout: float) -> list[str]:
    """JPEG files in base64. A video has its first, middle and last frame."""
    pictures = []
    for media in sample.media[:PICTURES_PER_ROW]:
        with suppress(BadRow):
            frames = decode(media, timeout)
            for number in sorted({0, len(frames) // 2, len(frames) - 1}):
                frames[number].thumbnail((PICTURE_SIDE, PICTURE_SIDE))
                frames[number].save(file := io.BytesIO(), "JPEG", quality=85)
                pictures.append(base64.b64encode(file.getvalue()).decode())
    return pictures[:PICTURES_PER_ROW]
