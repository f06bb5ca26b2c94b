"""Both models' answers to one question, in the worker's process. It holds the models of one run at a time."""

import gc
import hashlib
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from seetune.commands.chat import Dialogue, opening_of, read_question
from seetune.config.runs import OpenedRun, open_run
from seetune.config.schema import MediaSettings, RunConfig
from seetune.core.conversation import Turn
from seetune.core.device import gpu_count
from seetune.core.errors import BadRow, DataError
from seetune.core.events import Event, Note, Reporter
from seetune.core.example import Example, Media
from seetune.core.process_id import ProcessId
from seetune.core.task import TaskKind
from seetune.data.detections import read_boxes
from seetune.data.media.finder import File
from seetune.families.base import Family
from seetune.inference.generation import Completion, ignore_warning
from seetune.inference.tasks import last_picture, trained_task
from seetune.inference.thumbnails import PICTURES_PER_ROW, thumbnails
from seetune.metrics.fields import compared, parsed
from seetune.reporting.gallery import outlines_of
from seetune.server.errors import ApiError
from seetune.server.models import Model, load_models
from seetune.server.ui.ask.asked import Question
from seetune.server.ui.ask.replies import Loaded, Replies, Reply
from seetune.server.ui.workers import SoFar
from seetune.server.uploads import Uploads

PICTURE = "The picture"
"""What stands for the upload's name, in the question and in messages."""


@dataclass
class _Models:
    key: tuple[Any, ...]
    config: RunConfig
    named: list[Model]
    warnings: list[str]


_held: list[_Models] = []


class _Upload(Uploads):
    """The finder of a question's one picture, under the server's limits."""

    warn = staticmethod(ignore_warning)

    def __init__(self, settings: MediaSettings, content: bytes | None) -> None:
        super().__init__(settings, lambda _: None)
        self.settings = settings
        self._contents |= {PICTURE: content} if content else {}

    def find(self, source: Any, check: Callable[[str], object]) -> File:
        if source not in self._contents:
            raise BadRow("invalid_media", f"names the file {source!r:.100}; drop the picture in instead", of_row=True)
        return File(source, hashlib.sha256(self._contents[source]).hexdigest(), "")

    def read(self, measure: Callable[..., Any], file: File, *options: Any) -> Any:
        with self._opened(file.path) as path:
            return self._finder.read(measure, file._replace(path=path), *options)

    def frames_in_folder(self, source: Any) -> list[str]:
        return []


def answered(report: Reporter, folder: str, stamp: tuple[str, ...], spare_gpu: bool, question: Question) -> Replies:
    """Reports the replies as they grow. The picture is looked at first, since loading may take minutes."""
    spares_gpu = spare_gpu and gpu_count() > 0
    run = open_run(folder, {"use_cpu": True} if spares_gpu else {})
    task, upload = trained_task(run.record), _Upload(run.config.media, question.picture)
    try:
        asked = read_question(question.text, [PICTURE] if question.picture else [], [], run.config.media, upload)
        loaded = Loaded(folder, gpu_count() > 0 and not spares_gpu, ProcessId.of(), time.monotonic())
        report(SoFar(replies := Replies(loaded, spares_gpu)))
        models = _models_of(run, (folder, stamp, spares_gpu), report)
        replies.is_ready, replies.warnings = True, models.warnings
        replies.by_model = {model.name: Reply() for model in models.named}
        report(SoFar(replies))
        for model in models.named:
            _reply(
                model, models.config, [*opening_of(task), asked], upload, task.kind if task else None, replies, report
            )
    except ApiError as error:
        raise DataError(str(error)) from None
    return replies


def _models_of(run: OpenedRun, key: tuple[Any, ...], report: Reporter) -> _Models:
    if _held and _held[0].key == key:
        return _held[0]
    _held.clear()
    gc.collect()
    torch.cuda.empty_cache()
    warnings: list[str] = []

    def noting(event: Event) -> None:
        warnings.extend([event.text] if isinstance(event, Note) and event.warning else [])
        report(event)

    named, config = load_models(run, "tuned", True, 1, noting, any_base=True)
    _held.append(_Models(key, config, named, list(dict.fromkeys(warnings))))
    return _held[0]


def _reply(
    model: Model,
    config: RunConfig,
    turns: list[Turn],
    upload: _Upload,
    kind: TaskKind | None,
    replies: Replies,
    report: Reporter,
) -> None:
    reply, vision = replies.by_model[model.name], model.family.vision
    dialogue = Dialogue(model.runner, config, partial(upload.pixels, vision=vision))
    prompt = dialogue.prompt(turns)
    picture = last_picture(prompt)
    if picture and not replies.pictures:
        with ExitStack() as files:
            shown = tuple(files.enter_context(upload.readable(one)) for one in prompt.media[:PICTURES_PER_ROW])
            replies.pictures = thumbnails(Example.of(replace(prompt, media=shown)), config.media.media_timeout)
        replies.box_scale = vision.box_scale(picture)

    def on_text(piece: str) -> None:
        reply.text += piece
        report(SoFar(replies))

    with model.in_use():
        completion = dialogue.answer(prompt, on_text)
    # The boxes are on the last page, which a long document's thumbnails lack.
    is_shown = len(replies.pictures) == len(prompt.media)
    replies.by_model[model.name] = _read(completion, model.family, picture if is_shown else None, kind)
    report(SoFar(replies))


def _read(completion: Completion, family: Family, picture: Media | None, kind: TaskKind | None) -> Reply:
    reply, said = Reply(completion.text, completion.finish_reason), family.renderer.without_thought(completion.text)
    if picture:
        boxes, malformed = read_boxes(said, picture, family.vision)
        if kind == "boxes" or (boxes and kind != "json"):
            reply.outlines, reply.malformed_boxes = outlines_of(list(picture.source.file_size), None, boxes), malformed
    if reply.outlines is None and parsed(said) is not None:
        reply.fields = compared(said, said)
    return reply
