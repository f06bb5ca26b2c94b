"""The public functions. Each imports torch only once its settings are accepted, since that takes seconds."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from seetune.commands.evaluate.served.endpoint import Endpoint
from seetune.commands.python_values import Files, input_paths, media_sources, merged_settings, with_rows_stored
from seetune.commands.stop import stop_run
from seetune.commands.train_settings import accepted
from seetune.config.dialects.arguments import ConfigSource, merge
from seetune.config.dialects.llamafactory import resolve
from seetune.config.dialects.swift import start_swift
from seetune.config.pushing import AS_IT_IS, for_export, for_push
from seetune.config.runs import OpenedRun, open_run, results_folder
from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError, DataError, system_failures_explained
from seetune.core.events import Reporter
from seetune.core.files import EVALUATION_FILE, RUN_FILE, STATE_FILE, read_json
from seetune.core.findings import Problem
from seetune.core.folders import require_writable
from seetune.core.imports import put_off_scipy, without_collections
from seetune.core.processes import is_rank, prints_results
from seetune.core.results import (
    AuditResult,
    CheckResult,
    CompareResult,
    CorrectResult,
    DoctorResult,
    EstimateResult,
    EvalResult,
    ExportFormat,
    ExportResult,
    PredictResult,
    PushResult,
    ShownRow,
    TrainResult,
)
from seetune.metrics.functions import for_other_processes
from seetune.model.read_ahead import reading_ahead
from seetune.reporting.status_file import StatusFile

if TYPE_CHECKING:
    from seetune.commands.publish.repository import Repository
    from seetune.distributed.ranks import Ranks

ENDPOINT_TIMEOUT = 600.0
"""The OpenAI client's."""
ENDPOINT_REQUESTS = 4


@system_failures_explained()
def train(config: ConfigSource = None, /, **overrides: Any) -> TrainResult:
    """Checks, plans and trains, on all visible GPUs.

    `config` is a YAML file or a mapping, and `overrides` replace its keys. A failure raises a `SeetuneError`.
    """
    settings, starting_notes = start_swift(merged_settings(config, overrides))
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        settings["overwrite_output_dir"] = False  # the first start has done so, and a restart is to resume
    run_config, notes, output = accepted(settings)
    target = _push_target(run_config)

    with StatusFile(output, run_config) as status, reading_ahead(run_config.model):
        with without_collections():
            from seetune.distributed.launcher import launch
            from seetune.distributed.layout import node_layout
            from seetune.distributed.process_group import join

        if layout := node_layout(run_config.hardware):
            launch(["train"], for_other_processes(settings | {"hub_token": None}), layout)  # no rank of ours pushes
        else:
            with join(run_config.hardware, status.end) as (ranks, watchdog):
                with without_collections():
                    put_off_scipy()
                    from seetune.training.run import run_rank

                run_rank(run_config, notes + starting_notes, output, ranks, watchdog, status)
    result = TrainResult(output, read_json(output / "all_results.json"))
    if not target or _was_another_nodes(output):
        return result

    from seetune.commands.publish.run import send

    return replace(result, hub_url=send(output, target, run_config.model.secrets).hub_url)


def _push_target(config: RunConfig) -> "Repository | None":
    """Checks the repository, if this process is to push. It does so after the run, when no watchdog is left."""
    on_first_node = is_rank() or "RDZV_ID" in os.environ or os.environ.get("NODE_RANK", "").strip() in ("", "0")
    if not (config.hub.push_to_hub and config.output.do_train and prints_results() and on_first_node):
        return None

    from seetune.commands.publish.run import target_of_training

    return target_of_training(config)


def _was_another_nodes(output: Path) -> bool:
    """Returns whether another node had rank 0. Among elastic nodes, only the run decides that."""
    if is_rank() or "RDZV_ID" not in os.environ:
        return False
    hosts = [rank["host"] for rank in read_json(output / RUN_FILE).get("ranks", ())]
    return not hosts or socket.gethostname() in set(hosts) - {hosts[0]}


@system_failures_explained()
def stop(run: str | os.PathLike[str], /, *, wait: bool = True) -> str:
    """Makes the run in that output folder save its step and stop. Returns a sentence on how it has ended.

    Without `wait`, it returns as soon as the run has been asked.
    """
    return stop_run(Path(run).expanduser(), wait)


def check(config: ConfigSource = None, /, *, quick: bool = False, **overrides: Any) -> CheckResult:
    """Returns every problem in the settings and the data, and raises none of them. It loads no weights.

    All media are decoded, unless `quick`, which reads their headers only.
    """
    named = str(config) if config is not None and not isinstance(config, dict) else "the settings"
    try:
        run_config, notes = resolve(merged_settings(config, overrides))

        from seetune.commands.check import check_data

        result = check_data(run_config, notes, quick, named)
    except (ConfigError, DataError) as error:
        return CheckResult(str(error), problems=[Problem(named, 0, "error", "config", str(error))])
    try:
        _push_target(run_config)
    except ConfigError as error:
        problems = [Problem(named, 0, "error", "config", str(error)), *result.problems]
        return replace(result, refusal=str(error), problems=problems)
    return result


def show(
    config: ConfigSource = None,
    /,
    *,
    row: int | None = None,
    first_only: bool = False,
    pictures: str | os.PathLike[str] | None = None,
    epoch: int = 1,
    **overrides: Any,
) -> Iterator[ShownRow]:
    """Yields what the model is fed: all kept rows in order, those with the number `row`, or each data set's first.

    With `pictures`, each row's images are saved in that folder as the model sees them, as the row is yielded. With
    `augment`, training rows are shown as that `epoch` has them.
    """
    if epoch < 1:
        raise ConfigError("--epoch: epochs count from 1.")
    run_config, notes = resolve(merged_settings(config, overrides))

    from seetune.commands.show import shown_rows

    return shown_rows(run_config, notes, row, first_only, pictures, epoch)


@system_failures_explained()
def estimate(
    config: ConfigSource = None, /, *, gpus: int | None = None, gpu_memory: float | None = None, **overrides: Any
) -> EstimateResult:
    """Estimates the memory per device, without weights or a GPU.

    `gpu_memory` is in GB. Unset, it and `gpus` are this machine's.
    """
    if (gpus is not None and gpus < 1) or (gpu_memory is not None and not 0 < gpu_memory < 2**20):
        raise ConfigError("--gpus and --gpu-memory must be above 0.")
    run_config, notes = resolve(merged_settings(config, overrides), needs_data=False, ranks=gpus)

    from seetune.commands.estimate import run_estimate

    return run_estimate(run_config, notes, gpus, gpu_memory)


def doctor(timeout: float = 30) -> DoctorResult:
    """Tests this machine. With the launch variables of a run on several nodes, start it on each of them.

    `timeout` is the seconds that the ranks may go without progress while they test their communication.
    """
    from seetune.commands.doctor import examine

    return examine(timeout)


@system_failures_explained()
def eval(
    run: ConfigSource = None,
    /,
    *,
    rows: int | None = None,
    base: bool | None = None,
    loss: bool = True,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    endpoint_timeout: float = ENDPOINT_TIMEOUT,
    endpoint_requests: int = ENDPOINT_REQUESTS,
    **overrides: Any,
) -> EvalResult:
    """Scores a model on held-out rows, on all visible GPUs, and writes evaluation.json and the report.

    `rows` draws that many. Without `loss`, rows are only answered. `output_dir` puts the results elsewhere.

    `endpoint` is the URL of an OpenAI-compatible server, which is scored on the same rows. The base model is then left
    out, unless `base` is true. `endpoint_timeout` is in seconds, and `endpoint_requests` rows are sent at once.
    """
    if rows is not None and rows < 1:
        raise ConfigError("--rows must be at least 1.")
    about = {
        "endpoint_model": endpoint_model,
        "endpoint_timeout": endpoint_timeout,
        "endpoint_requests": endpoint_requests,
    }
    if endpoint is None and tuple(about.values()) != (None, ENDPOINT_TIMEOUT, ENDPOINT_REQUESTS):
        raise ConfigError("--endpoint-model, --endpoint-timeout and --endpoint-requests need --endpoint URL.")
    server = None if endpoint is None else Endpoint(str(endpoint), endpoint_model, endpoint_timeout, endpoint_requests)
    with_base = server is None if base is None else base
    run, overrides = with_rows_stored(run), with_rows_stored(overrides)
    opened = open_run(run, overrides, with_data=True)

    from seetune.reporting.evaluations import result_of

    def work(folder: Path, ranks: "Ranks", watchdog: Reporter) -> None:
        from seetune.commands.evaluate.rank import evaluate_run

        evaluate_run(opened, rows, with_base, loss, server, folder, ranks, watchdog)

    options = [
        "--base" if with_base else "--no-base",
        "--loss" if loss else "--no-loss",
        *([f"--rows={rows}"] if rows else []),
    ]
    # The URL may hold a password, and other users of the machine can read a rank's command line.
    private = {"endpoint": server.given} | about if server else {}
    with _done_on_all_ranks(["eval", *options], run, overrides, opened, work, private) as folder:
        stored = read_json(folder / EVALUATION_FILE)
        return result_of(stored.get("served", [{}])[0] if server else stored, with_base)


@system_failures_explained()
def audit(run: ConfigSource = None, /, **overrides: Any) -> AuditResult:
    """Ranks labelled rows by how likely the label is wrong, on all visible GPUs, and writes audit.json.

    The rows are the run's training and held-out rows, unless `dataset` or `eval_dataset` names others.
    """
    run, overrides = with_rows_stored(run), with_rows_stored(overrides)
    opened = open_run(run, overrides, with_data="all")

    from seetune.commands.audit.record import read_audit

    def work(folder: Path, ranks: "Ranks", watchdog: Reporter) -> None:
        from seetune.commands.audit.rank import audit_run

        audit_run(opened, folder, ranks, watchdog)

    with _done_on_all_ranks(["audit"], run, overrides, opened, work) as folder:
        result = read_audit(folder)
    return result if folder.exists() else replace(result, file=None)


@contextmanager
def _done_on_all_ranks(
    command: list[str],
    run: ConfigSource,
    overrides: dict[str, Any],
    opened: OpenedRun,
    work: Callable[[Path, "Ranks", Reporter], None],
    options: dict[str, Any] | None = None,
) -> Iterator[Path]:
    """Does the work, and yields the folder of its results.

    That is a temporary one if the model has no folder and no output_dir is given.
    """
    with ExitStack() as scratch:
        named = merge(None, overrides).get("output_dir") or (opened.folder and results_folder(opened.folder))
        if named:
            require_writable(named, "output_dir")
        folder = Path(named or scratch.enter_context(tempfile.TemporaryDirectory())).expanduser()
        options = {"output_dir": str(folder)} | (options or {})
        _on_all_ranks(command, run, overrides, options, opened, partial(work, folder))
        yield folder


def _on_all_ranks(
    command: list[str],
    run: ConfigSource,
    overrides: dict[str, Any],
    options: dict[str, Any],
    opened: OpenedRun,
    work: Callable[["Ranks", Reporter], None],
) -> None:
    """Does the work in this process, or launches ranks. Each opens the run again, and gets `options` as they are."""
    from seetune.distributed.launcher import launch
    from seetune.distributed.layout import node_layout
    from seetune.distributed.process_group import join

    if layout := node_layout(opened.config.hardware):
        folder = [os.fspath(run)] if isinstance(run, str | os.PathLike) else []
        given = for_other_processes(merge(None if folder else run, overrides))
        launch([command[0], *folder, *command[1:], "--overrides"], given | options, layout)
    else:
        with join(opened.config.hardware) as (ranks, watchdog):
            work(ranks, watchdog)


@system_failures_explained()
def compare(*runs: str | os.PathLike[str], data: str | None = None) -> CompareResult:
    """Sets runs, checkpoints or exports beside the first of them, from what they have stored. It loads no model.

    `data` chooses among the data sets that they were all evaluated on.
    """
    if len(runs) < 2 or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise ConfigError("compare needs the folders of two runs or more, each as an argument of its own.")

    from seetune.commands.compare.run import run_compare

    return run_compare(runs, data)


@system_failures_explained()
def predict(
    run: ConfigSource = None, /, *, input: Any, to: str | os.PathLike[str], prompt: str | None = None, **overrides: Any
) -> PredictResult:
    """Answers pictures or rows, on all visible GPUs, and appends one JSON line for each to the file `to`.

    `input` is a folder, a picture, a pattern, a data file, a list of those, or rows as `dataset` takes them. Those
    that have no question are asked `prompt`, or else the one from training. A second call finishes the file.
    """
    from seetune.commands.predict.job import open_job

    run, inputs = with_rows_stored(run), input_paths(input)
    job = open_job(run, inputs, prompt, Path(to).expanduser(), overrides)

    def work(ranks: "Ranks", watchdog: Reporter) -> None:
        from seetune.commands.predict.rank import predict_run

        predict_run(job, ranks, watchdog)

    _on_all_ranks(["predict"], run, overrides, {"input": inputs, "prompt": prompt, "to": str(job.to)}, job.run, work)

    from seetune.commands.predict.counting import summarised

    return summarised(job.to)


@system_failures_explained()
def correct(
    run: ConfigSource = None,
    /,
    *,
    answer: str,
    file: str | os.PathLike[str] | None = None,
    row: int | None = None,
    prompt: str | None = None,
    image: Files = (),
    to: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> CorrectResult:
    """Saves the right answer to a question as a row of a new file. It loads no weights, and changes no data.

    The question is that of a `row` in a `file` of the run's data, or else `prompt` with any `image`. Boxes in `answer`
    are in the model's own coordinates. `to` is the folder for the rows, instead of `corrections` in the run's.
    """
    images = media_sources(image)
    if (file is None) != (row is None) or (file is None) == (prompt is None and not images):
        raise ConfigError("correct needs --file and --row for a row of the data, or else --prompt or --image.")
    if not answer.strip():
        raise DataError("The answer is empty. Write what the model should say.")
    run, overrides = with_rows_stored(run), with_rows_stored(overrides)

    from seetune.commands.correct.run import NewQuestion, run_correct
    from seetune.commands.correct.sources import Place

    asked = NewQuestion(prompt, images) if file is None or row is None else Place(os.fspath(file), row)
    return run_correct(run, overrides, asked, answer.strip(), Path(to).expanduser() if to else None)


@system_failures_explained()
def export(
    run: ConfigSource = None,
    /,
    to: str | os.PathLike[str] | None = None,
    format: ExportFormat = "safetensors",
    **overrides: Any,
) -> ExportResult:
    """Writes a merged, standalone model. The folder gets its files only once they are verified."""
    if format not in get_args(ExportFormat):
        raise ConfigError(f"'{format}' is not a format of exports. Choose safetensors or gguf.", "format")
    run = with_rows_stored(run)
    hub, overrides = for_export(run, with_rows_stored(overrides))
    opened = open_run(run, overrides)
    if not (named := to or opened.config.export.export_dir):
        unmerged = f" {AS_IT_IS}" if hub else ""
        raise ConfigError(f"export_dir is missing. Name the new folder with --to DIR.{unmerged}")
    folder = Path(named).expanduser()
    require_writable(folder, "export_dir")

    from seetune.commands.export.run import run_export
    from seetune.commands.publish.run import checked_target, send

    target = checked_target(hub, folder) if hub else None
    result = run_export(opened, folder, format)
    return replace(result, hub_url=send(folder, target, {}).hub_url) if target else result


@system_failures_explained()
def push(folder: str | os.PathLike[str], /, **settings: Any) -> PushResult:
    """Pushes a run's result, a checkpoint or an export to the Hugging Face hub, by the keys for publishing."""
    hub, of_base = for_push(settings)

    from seetune.commands.publish.run import push_folder

    return push_folder(Path(folder).expanduser(), hub, of_base)


@system_failures_explained()
def report(run: str | os.PathLike[str], /, to: str | os.PathLike[str] | None = None) -> Path:
    """Writes one self-contained HTML page about a run, finished or not, and returns its path. It needs no model."""
    folder = Path(run).expanduser()
    if not any((folder / name).exists() for name in (RUN_FILE, STATE_FILE, EVALUATION_FILE)):
        raise ConfigError(f"{folder} holds no run of seetune's: it has no {RUN_FILE}. Name the run's output_dir.")

    from seetune.reporting.page import write_report

    return write_report(folder, Path(to).expanduser() if to else None)


class Chat:
    """A conversation with a trained model, on one device. Answers are greedy unless the settings ask otherwise."""

    def __init__(self, run: ConfigSource = None, /, **overrides: Any) -> None:
        """Reads the settings. The weights are loaded for the first valid question."""
        self._run = open_run(with_rows_stored(run), with_rows_stored(overrides))
        self._dialogue: Any = None

    def ask(
        self, prompt: str, *, image: Files = (), video: Files = (), on_text: Callable[[str], object] | None = None
    ) -> str:
        """Returns the answer. `on_text` gets each piece of it as it comes.

        Media go where the prompt has `<image>` or `<video>`, or else before it.
        """
        from seetune.commands.chat import load_dialogue, read_question
        from seetune.reporting.console import own_console

        question = read_question(prompt, media_sources(image), media_sources(video), self._run.config.media)
        with own_console() as console:
            if self._dialogue is None:
                self._dialogue = load_dialogue(self._run, console)
            console.close()
            return self._dialogue.ask(question, on_text)

    def check(self, *, image: Files = (), video: Files = ()) -> None:
        """Raises `DataError` if a file is missing or is no picture or video. It does not load the model."""
        from seetune.commands.chat import read_question

        read_question("?", media_sources(image), media_sources(video), self._run.config.media)

    def clear(self) -> None:
        """Forgets the conversation, and keeps the model."""
        if self._dialogue:
            self._dialogue.clear()


def chat(
    run: ConfigSource = None, /, prompt: str = "", *, image: Files = (), video: Files = (), **overrides: Any
) -> str:
    """Returns one answer. For several, `Chat` loads the model only once."""
    return Chat(run, **overrides).ask(prompt, image=image, video=video)
