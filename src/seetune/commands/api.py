"""The public functions. Each imports torch only once its settings are accepted, since that takes seconds."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from PIL.Image import Image

from seetune.config.dialects.arguments import ConfigSource, key_of, merge
from seetune.config.dialects.llamafactory import resolve
from seetune.config.dialects.swift_start import start_swift
from seetune.config.rules import local_inputs, output_folder
from seetune.config.runs import OpenedRun, open_run
from seetune.config.stored_yaml import escaped
from seetune.core.answers import Answer
from seetune.core.errors import ConfigError, DataError, system_failures_explained
from seetune.core.files import EVALUATION_FILE, EXPORT_FILE, RUN_FILE, STATE_FILE, WEIGHT_FILES, read_json
from seetune.core.findings import Problem
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.output import LEDGER, OutputFolder
from seetune.core.results import (
    CheckResult,
    DemoResult,
    DoctorResult,
    EstimateResult,
    EvalResult,
    ExportResult,
    ShownRow,
    TrainResult,
)

Given = TypeVar("Given", bound=ConfigSource)


def _with_rows_kept(settings: Given) -> Given | dict[str, Any]:
    """Rows in memory become the paths of their copies. Their text is never interpolated."""
    if not isinstance(settings, Mapping):
        return settings
    kept = dict(settings)
    for written, given in settings.items():
        key = key_of(written)
        names = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        is_named = isinstance(given, os.PathLike) or all(isinstance(name, str | int | float | None) for name in names)
        if key in ("dataset", "eval_dataset") and not is_named:
            from seetune.data.sources.in_memory import as_paths  # only here, since its imports take a while

            kept |= escaped({written: as_paths(key, given)})
    return kept


def _merged(config: ConfigSource, overrides: dict[str, Any]) -> dict[str, Any]:
    return merge(_with_rows_kept(config), _with_rows_kept(overrides))


@system_failures_explained()
def train(config: ConfigSource = None, /, **overrides: Any) -> TrainResult:
    """Checks, plans and trains, on all visible GPUs.

    `config` is a YAML file or a mapping, and `overrides` replace its keys. A failure raises a `SeetuneError`.
    """
    settings, starting_notes = start_swift(_merged(config, overrides))
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        settings["overwrite_output_dir"] = False  # the first start has done so, and a restart is to resume
    run_config, notes = resolve(settings)
    output = output_folder(run_config)
    if run_config.output.do_train and not run_config.train_sets:
        raise ConfigError("dataset is missing. Name the data to train on, or set do_train: false to only evaluate.")

    from seetune.distributed.launcher import launch
    from seetune.distributed.layout import node_layout
    from seetune.distributed.process_group import join

    if layout := node_layout(run_config.hardware):
        launch(["train"], settings, layout)
    else:
        with join(run_config.hardware) as (ranks, watchdog):
            from seetune.training.run import run_rank

            run_rank(run_config, notes + starting_notes, output, ranks, watchdog)
    return TrainResult(output, read_json(output / "all_results.json"))


def check(config: ConfigSource = None, /, *, quick: bool = False, **overrides: Any) -> CheckResult:
    """Every problem in the settings and the data, without loading weights. It returns them, and raises none.

    All media are decoded, unless `quick`, which reads their headers only.
    """
    named = str(config) if config is not None and not isinstance(config, dict) else "the settings"
    try:
        run_config, notes = resolve(_merged(config, overrides))

        from seetune.commands.check import check_data

        return check_data(run_config, notes, quick, named)
    except (ConfigError, DataError) as error:
        return CheckResult(str(error), problems=[Problem(named, 0, "error", "config", str(error))])


def show(
    config: ConfigSource = None,
    /,
    *,
    row: int | None = None,
    first_only: bool = False,
    pictures: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> Iterator[ShownRow]:
    """What the model is fed: every kept row in file order, those with the number `row`, or each data set's first.

    With `pictures`, each row's images are saved in that folder as the model sees them, as the row is yielded.
    """
    run_config, notes = resolve(_merged(config, overrides))

    from seetune.commands.show import shown_rows

    return shown_rows(run_config, notes, row, first_only, pictures)


@system_failures_explained()
def estimate(
    config: ConfigSource = None, /, *, gpus: int | None = None, gpu_memory: float | None = None, **overrides: Any
) -> EstimateResult:
    """Memory per device, without weights or a GPU. `gpu_memory` is in GB; unset, both are this machine's."""
    if (gpus is not None and gpus < 1) or (gpu_memory is not None and not 0 < gpu_memory < 2**20):
        raise ConfigError("--gpus and --gpu-memory must be above 0.")
    run_config, notes = resolve(_merged(config, overrides), needs_data=False, ranks=gpus)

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
    run: ConfigSource = None, /, *, rows: int | None = None, base: bool = True, loss: bool = True, **overrides: Any
) -> EvalResult:
    """Loss and generated answers on held-out rows, on all visible GPUs. It writes evaluation.json and the report.

    `rows` draws that many. Without `loss`, rows are only answered. `output_dir` puts the results elsewhere.
    """
    if rows is not None and rows < 1:
        raise ConfigError("--rows must be at least 1.")
    run, overrides = _with_rows_kept(run), _with_rows_kept(overrides)
    opened, given = open_run(run, overrides, with_data=True), merge(None, overrides)

    from seetune.distributed.launcher import launch
    from seetune.distributed.layout import node_layout
    from seetune.distributed.process_group import join

    with ExitStack() as scratch:
        named = given.get("output_dir") or _own_folder(opened) or scratch.enter_context(tempfile.TemporaryDirectory())
        output = Path(named).expanduser()
        if layout := node_layout(opened.config.hardware):
            source = [os.fspath(run)] if isinstance(run, str | os.PathLike) else []
            settings = (given if source else merge(run, overrides)) | {"output_dir": str(output)}
            options = [*[f"--rows={rows}"] * bool(rows), *["--no-base"] * (not base), *["--no-loss"] * (not loss)]
            launch(["eval", *source, *options, "--overrides"], settings, layout)
        else:
            with join(opened.config.hardware) as (ranks, watchdog):
                from seetune.commands.evaluate import evaluate_run

                evaluate_run(opened, rows, base, loss, output, ranks, watchdog)
        stored = read_json(output / EVALUATION_FILE)
    metrics, answered = stored.get("metrics", {}), stored.get("rows", [])
    tuned, untuned = ([Answer(**row[model]) for row in answered if model in row] for model in ("tuned", "base"))
    overlap = stored.get("trained_on"), stored.get("shared_pictures", [])
    return EvalResult(metrics.get("tuned", {}), metrics.get("base", {}), tuned, untuned, *overlap)


def _own_folder(run: OpenedRun) -> Path | None:
    """An export gets published, and an evaluation holds the user's rows, so that goes beside it."""
    if run.folder and (run.folder / EXPORT_FILE).exists():
        return Path(f"{run.folder.resolve()}-evaluation")
    return run.folder


@system_failures_explained()
def export(run: ConfigSource = None, /, to: str | os.PathLike[str] | None = None, **overrides: Any) -> ExportResult:
    """A merged, standalone model. The folder gets its files only once they are verified."""
    opened = open_run(_with_rows_kept(run), _with_rows_kept(overrides))
    if not (named := to or opened.config.export.export_dir):
        raise ConfigError("export_dir is missing. Name the new folder with --to DIR.")

    from seetune.commands.export.merge import export_run
    from seetune.training.preparation import own_console

    with own_console() as console, closing(OutputFolder(Path(named).expanduser(), console, "export_dir")) as output:
        _claim(output, opened)
        return export_run(opened, output, console)


def _claim(output: OutputFolder, run: OpenedRun) -> None:
    """The folder must be empty, or hold an export that is as we wrote it and that this one does not rest on."""
    folder = output.path
    if folder.resolve() in [path.resolve() for _, path in local_inputs(run.config)]:
        raise ConfigError(f"export_dir: {folder} is what is being exported. Choose another folder.")
    output.refuse_inputs(
        [*local_inputs(run.config), *(local_inputs(run.config.with_model(run.base)) if run.base else ())], WEIGHT_FILES
    )
    output.lock()
    earlier = {Path(name).parts[0] for name in read_manifest(folder)} if (folder / EXPORT_FILE).exists() else set()
    # An export that was killed while its files were moved in has no manifest yet.
    interrupted = not any(
        (folder / name).exists() for name in (MANIFEST, RUN_FILE, EVALUATION_FILE, "all_results.json")
    )
    half_moved = {path.name for path in folder.iterdir() if interrupted and not output.is_foreign(path.name)}
    if others := sorted({path.name for path in folder.glob("[!.]*")} - earlier - {MANIFEST, LEDGER} - half_moved):
        raise ConfigError(f"export_dir: {folder} holds {others[0]}, which no export wrote. Choose an empty folder.")
    output.require_free([*earlier, MANIFEST])


@system_failures_explained()
def report(run: str | os.PathLike[str], /, to: str | os.PathLike[str] | None = None) -> Path:
    """Writes one self-contained HTML page about a run, finished or not, and returns its path. It needs no model."""
    folder = Path(run).expanduser()
    if not any((folder / name).exists() for name in (RUN_FILE, STATE_FILE, EVALUATION_FILE)):
        raise ConfigError(f"{folder} holds no run of seetune's: it has no {RUN_FILE}. Name the run's output_dir.")

    from seetune.reporting.page import write_report

    return write_report(folder, Path(to).expanduser() if to else None)


Medium = str | os.PathLike[str] | bytes | Image


Files = Medium | Sequence[Medium]


def _listed(files: Files) -> list[Any]:
    return [
        _source(one)
        for one in (files if isinstance(files, Sequence) and not isinstance(files, str | bytes) else [files])
        if one is not None
    ]


def _source(medium: Any) -> Any:
    if isinstance(medium, str | os.PathLike):
        return os.path.expanduser(medium)  # noqa: PTH111 (or a URL)
    if isinstance(medium, bytes):
        return medium
    if isinstance(medium, list | tuple):  # the frames of one video
        return _listed(medium)
    if not isinstance(medium, Image):
        raise DataError(f"Media are paths, URLs, bytes or PIL images, not values of the type {type(medium).__name__}.")
    from seetune.data.media.pil_images import as_file

    try:
        return as_file(medium)
    except ValueError as error:
        raise DataError(f"The prompt: {error}.") from None


class Chat:
    """A conversation with a trained model, on one device. Answers are greedy unless the settings ask otherwise."""

    def __init__(self, run: ConfigSource = None, /, **overrides: Any) -> None:
        """The weights are loaded for the first question, once that is found to be sound."""
        self._run = open_run(_with_rows_kept(run), _with_rows_kept(overrides))
        self._dialogue: Any = None

    def ask(
        self, prompt: str, *, image: Files = (), video: Files = (), on_text: Callable[[str], object] | None = None
    ) -> str:
        """`on_text` gets each piece of the answer as it comes. Media go at their `<image>` or `<video>`, or first."""
        from seetune.commands.chat import open_dialogue
        from seetune.inference.dialogue import read_question
        from seetune.training.preparation import own_console

        question = read_question(prompt, _listed(image), _listed(video), self._run.config)
        with own_console() as console:
            self._dialogue = self._dialogue or open_dialogue(self._run, console)
            console.close()
            return self._dialogue.ask(question, on_text)

    def clear(self) -> None:
        """Forgets the conversation, and keeps the model."""
        if self._dialogue:
            self._dialogue.clear()


def chat(
    run: ConfigSource = None, /, prompt: str = "", *, image: Files = (), video: Files = (), **overrides: Any
) -> str:
    """One answer. For several, `Chat` loads the model only once."""
    return Chat(run, **overrides).ask(prompt, image=image, video=video)


def demo(output_dir: str | os.PathLike[str] = "saves/demo") -> DemoResult:
    """Teaches SmolVLM-256M-Instruct handwritten digits, and scores its answers on held-out ones before and after.

    The folder gets an ordinary data set, the YAML file that trained on it, the adapter and demo_results.json.
    """
    from seetune.commands.digits import run_demo

    return run_demo(Path(output_dir))
