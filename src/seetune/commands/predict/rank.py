"""One rank's part of `predict`. The first rank reads the inputs and writes the lines, and all ranks answer."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from seetune.commands.predict.inputs import Input, Inputs, open_inputs
from seetune.commands.predict.job import Job
from seetune.commands.predict.lines import answered, failure, line_of, placed
from seetune.commands.predict.output import PredictionFile, Resumed, Stamper
from seetune.commands.predict.prompts import Prepared, Prompter
from seetune.config.runs import OpenedRun
from seetune.config.schema import RunConfig
from seetune.core.conversation import Origin
from seetune.core.device import heap_kept
from seetune.core.digests import digest_of
from seetune.core.errors import system_failures_explained
from seetune.core.events import Note, Reporter, Working, broadcast
from seetune.core.example import TokenSequence
from seetune.core.findings import counted
from seetune.core.memory import out_of_memory_explained
from seetune.core.task import TaskKind
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.loader import decoder_pool
from seetune.distributed.ranks import Ranks
from seetune.inference.evaluation import evaluation_pack_tokens
from seetune.inference.generation import Request, Sampling, seed_of
from seetune.inference.loading import load_to_answer, read_family
from seetune.inference.media_supply import StreamedMedia
from seetune.inference.records import answering_settings
from seetune.inference.runner import Runner
from seetune.inference.slots import Slots
from seetune.inference.tasks import trained_task
from seetune.inference.traits import with_trained_thinking
from seetune.model.pinning import checked_source, pinned_run
from seetune.reporting.console import own_console

MOST_BATCHES = 8
"""Lines are written after each round. Rounds grow to this many batches a rank, since slots stand idle as one ends."""


def predict_run(job: Job, ranks: Ranks, watchdog: Reporter) -> None:
    with system_failures_explained(), own_console() as console, closing(PredictionFile(job.to)) as output:
        report = broadcast([watchdog, console] if ranks.rank == 0 else [watchdog])
        for note in job.run.notes:
            report(note)
        ranks.leader_only(lambda: output.lock(report))
        run = pinned_run(job.run, ranks)
        task, config = trained_task(run.record), _with_question(job, run)
        if job.files and job.prompt is None and config.rows.prompt:
            report(Note(f"Asking the question from training: {config.rows.prompt!r:.300}"))
        inputs = Inputs(lambda: iter(()), 0)
        waiting = inputs.read()

        def count_inputs() -> int:
            nonlocal inputs
            report(Working("reading the input", slow=True))
            inputs = open_inputs(job, config, report)
            return inputs.count

        total = ranks.leader_only(count_inputs)
        family = read_family(config.model, config, report)
        system = task.system if task and "default_system" not in job.given_keys else None
        prompter = Prompter(config, family, system, prompt_is_given=job.prompt is not None)
        report(Working("checking the model's weights", slow=True))
        kind = job.kind or (task.kind if task else None)
        stamper = Stamper(checked_source(run, ranks, report).fingerprint(), _settings_digest(config, kind))

        def resume() -> Resumed:
            nonlocal waiting
            found, waiting = output.resume(inputs.read(), prompter, stamper, report)
            return found

        def mend() -> None:
            if found.outdated:
                ranks.leader_only(lambda: output.mend(found))

        found = ranks.leader_only(resume)
        done = found.reached - len(found.again)
        if done:
            report(Note(f"{job.to} already has the lines of {done:,} of {counted(total, 'input')}."))
        if found.again:
            report(Note(f"Trying again {counted(len(found.again), 'input')} that had failed."))
        if done == total:
            mend()
            return
        runner = load_to_answer(run, config, family, ranks, report)
        with decoder_pool(config.data) as pool, heap_kept(ranks.device):
            rounds = _Rounds(runner, prompter, stamper, kind, pool, done, total)
            earlier = enumerate(islice(inputs.read(), max(found.again, default=-1) + 1))
            rounds.run((one for number, one in earlier if number in found.again), output.hold)
            mend()
            rounds.run(waiting, output.append)


def _with_question(job: Job, run: OpenedRun) -> RunConfig:
    task, stored = trained_task(run.record), run.record.settings if run.record else {}
    question = job.prompt or (task and task.question) or run.config.rows.prompt or stored.get("prompt")
    return with_trained_thinking(run).with_changes(prompt=question)


def _settings_digest(config: RunConfig, kind: TaskKind | None) -> str:
    """The device and its precision are left out, so that another machine can finish the file."""
    generation = config.generation
    seed = config.schedule.seed if generation.samples else None
    return digest_of([answering_settings(config), generation.max_new_tokens, seed, config.rows.prompt, kind])


@dataclass
class _Rounds:
    """The work on the inputs that have no line yet. No row, token or pixel of a round is kept after it."""

    runner: Runner
    prompter: Prompter
    stamper: Stamper
    kind: TaskKind | None
    pool: Executor
    done: int
    total: int
    _remarks: set[str] = field(default_factory=set)

    def run(self, waiting: Iterator[Input], write: Callable[[list[bytes]], None]) -> None:
        """Only the first rank has `waiting` inputs."""
        ranks, batches = self.runner.ranks, 1
        one_batch = self.prompter.config.hardware.per_device_eval_batch_size * ranks.count
        while inputs := ranks.leader_only(partial(_next_of, waiting, batches * one_batch)):
            share = math.ceil(len(inputs) / ranks.count)  # neighbours stay together, since they may share a picture
            own = list(map(self._prepared, inputs[ranks.rank * share :][:share]))
            lines = list(map(self._line, own, self._answers(own)))
            by_rank = ranks.gather((lines, [(_name(one.input), one.remarks) for one in own]))
            ranks.leader_only(partial(write, [line for theirs, _ in by_rank for line in theirs]))
            for name, remarks in (pair for _, theirs in by_rank for pair in theirs):
                self._tell(name, remarks)
            self.done, batches = self.done + len(inputs), min(2 * batches, MOST_BATCHES)

    def _prepared(self, one: Input) -> Prepared:
        self.runner.report(Working("answering", rows=(one.origin,), done=self.done, total=self.total))
        return self.prompter(one)

    def _answers(self, own: Sequence[Prepared]) -> list[dict[str, Any]]:
        runner, config = self.runner, self.prompter.config
        prompts = [one.prompt for one in own if one.prompt]
        requests = [Request(one, Sampling(config.generation, seed_of(one, config), True)) for one in prompts]
        lengths = np.array(list(map(len, prompts)), dtype=np.int64)
        # Every slot is as long as the longest, so very long prompts come fewer at a time.
        fitting = config.evaluation_tokens // int(lengths.max(initial=1))
        slots = Slots(max(min(config.hardware.per_device_eval_batch_size, fitting, len(prompts)), 1))
        policy = CachePolicy(0, "predict", lambda _: False)
        media = StreamedMedia(
            runner.family.vision, config.media.media_timeout, self.pool, None, policy, lambda _: False
        )

        def show(rows: tuple[Origin, ...], done: int) -> None:
            done = min(self.done + done * runner.ranks.count, self.total)
            runner.report(Working("answering", rows=rows, done=done, total=self.total))

        with out_of_memory_explained("answering", runner.ranks.rank, "Lower per_device_eval_batch_size."):
            pack_tokens = evaluation_pack_tokens(config, lengths, None if runner.family.decoder.packs else 1)
            completions = iter(runner.generate(requests, media, slots, pack_tokens, show))

        def fields_of(prompt: TokenSequence) -> dict[str, Any]:
            completion = next(completions)
            if bad := media.failure_in(prompt.media):
                return failure(bad.message)
            return answered(prompt, completion, runner.family, self.kind, bool(config.generation.json_schema))

        return [fields_of(one.prompt) if one.prompt else failure(one.error) for one in own]

    def _line(self, prepared: Prepared, ours: dict[str, Any]) -> bytes:
        if "error" in ours:
            prepared.remarks = {"error": ours["error"]}
            ours["error"] = placed(ours["error"], prepared.input)
        return line_of(prepared.input.fields, ours | {"stamp": self.stamper(prepared, "error" in ours)})

    def _tell(self, name: str, remarks: dict[str, str]) -> None:
        """Shows the first remark of each kind at once, so that a wrong setting is seen while there is time."""
        for kind in sorted(remarks.keys() - self._remarks):
            self._remarks.add(kind)
            self.runner.report(Note(f"{name}: {remarks[kind]}. Others like it are not named.", kind != "unread_field"))


def _next_of(waiting: Iterator[Input], count: int) -> list[Input]:
    return list(islice(waiting, count))


def _name(one: Input) -> str:
    return one.origin.file if one.is_file else str(one.origin)
