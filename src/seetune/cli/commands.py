"""The commands and their options. Those whose result is on disk do not fail for what they print."""

import json
import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from seetune.cli import printing
from seetune.cli.chat import answer, converse
from seetune.cli.comparison import print_compare
from seetune.cli.suspects import print_audit
from seetune.commands import api
from seetune.commands.demo import demo as run_demo
from seetune.config.dialects.arguments import ConfigSource, merge, split_arguments
from seetune.config.dialects.json_schema import json_schema
from seetune.config.dialects.swift_deploy import read_deploy
from seetune.config.schema import SECTION_OF
from seetune.config.stored_yaml import escaped
from seetune.core import VERSION
from seetune.core.errors import ConfigError, DataError, RankError, SeetuneError
from seetune.core.processes import is_leader, prints_results
from seetune.core.results import ExportFormat
from seetune.core.terminal import harmless_output, say
from seetune.server.run import serve as run_server
from seetune.server.ui.run import ui as run_ui

VERIFIED = {
    "tensors": "Verified at level 1 of 3, tensors: the files read back, and every tensor is accounted for.",
    "llama-server": "Verified at level 2 of 3, llama-server: it reads prompts and answers as the merged model does.",
}
TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
INSTEAD_OF = {
    "webui": "Use `seetune ui`.",
    "webchat": "Use `seetune chat RUN --image PATH`.",
    "env": "Use `seetune doctor`.",
    "version": "Use `seetune --version`.",
    "help": "Use `seetune --help`.",
    "infer": "Use `seetune predict RUN --input PATH --to FILE`, or `seetune chat RUN`.",
    "merge-lora": "Run `seetune export RUN --to DIR`.",
    "web-ui": "Use `seetune ui`.",
    "app": "Use `seetune chat RUN --image PATH`.",
    "sample": "For sampled answers to your rows, run `seetune eval RUN eval_dataset=FILE do_sample=true`.",
    "rollout": "It needs no server: `seetune rlhf --rlhf_type grpo` samples with the model that it trains.",
}
"""The advice for each command of LLaMA-Factory or ms-swift that seetune does not have."""

app = typer.Typer(
    help="Fine-tune vision-language models: exactly what you asked for, with no hangs and no NaN.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _keys(incomplete: str) -> list[str]:
    """Returns the keys for the shell's completion. If there are none, the shell completes a file's name."""
    return [f"{key}=" for key in SECTION_OF if incomplete and key.startswith(incomplete)]


def _with_keys(first: str, description: str) -> Any:
    metavar = f"{first} [key=value | --key value]..."
    return typer.Argument(metavar=metavar, help=description, show_default=False, autocompletion=_keys)


Settings = Annotated[
    list[str] | None,
    _with_keys("[CONFIG]", "A LLaMA-Factory or ms-swift YAML file, settings that override it, or both."),
]
Run = Annotated[
    list[str] | None,
    _with_keys("RUN", "An output folder, a checkpoint, an export or a LLaMA-Factory YAML file, and overrides."),
]
Folder = Annotated[
    list[str] | None,
    _with_keys("FOLDER", "An output folder, a checkpoint or an export, and keys such as hub_model_id."),
]


def _print_version(asked: bool) -> None:
    if asked:
        say(f"seetune {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show it and exit.")] = False,
) -> None:
    pass


@app.command("sft", context_settings=TAKES_SETTINGS, help="Train, under ms-swift's name for that.")
@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def train(settings: Settings = None) -> None:
    """Check, plan and train.

    Three keys are enough: model_name_or_path, dataset and output_dir. The metrics go to standard output as JSON.
    """
    _train(*split_arguments(settings or []))


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def rlhf(settings: Settings = None) -> None:
    """Train on pairs, rewards or a teacher, with the flags of ms-swift's `swift rlhf`."""
    given = merge(*split_arguments(settings or []))
    _train(escaped({"rlhf_type": given.get("stage") or "dpo"} | given), {})


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def pt(settings: Settings = None) -> None:
    """Train on plain texts, with the flags of ms-swift's `swift pt`."""
    _train(escaped({"stage": "pt"} | merge(*split_arguments(settings or []))), {})


def _train(config: ConfigSource, overrides: dict[str, Any]) -> None:
    with redirect_stdout(sys.stderr):  # trackers print to standard output, which is for the result alone
        result = api.train(config, **overrides)
    if prints_results():
        say(json.dumps(result.metrics | ({"hub_url": result.hub_url} if result.hub_url else {})))


@app.command()
@harmless_output()
def stop(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The output folder of a run.", show_default=False)],
    wait: Annotated[bool, typer.Option(help="Wait until it has saved.")] = True,
) -> None:
    """Make a run save its step and stop. Its own command resumes it."""
    say(api.stop(folder, wait=wait))


@app.command(context_settings=TAKES_SETTINGS)
def check(
    settings: Settings = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read the media's headers only.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, with every problem.")] = False,
) -> None:
    """Find every problem in the settings and the data, without loading weights.

    The exit code is 2 if train would refuse them.
    """
    file, overrides = split_arguments(settings or [], options=("quick",))
    result = api.check(file, quick=quick, **overrides)
    if as_json:
        say(json.dumps(result, default=vars))
    elif result.datasets:
        printing.print_check(result)
    if result.refusal:
        raise DataError(result.refusal)


@app.command(context_settings=TAKES_SETTINGS)
def show(
    settings: Settings = None,
    row: Annotated[int | None, typer.Option(help="The row with this number, counted from 1 in its file.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every kept row, not the first of each data set.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON line per row, with ids and labels.")] = False,
    pictures: Annotated[Path | None, typer.Option(help="Save each image here as the model sees it.")] = None,
    epoch: Annotated[int, typer.Option(help="With augment, show training rows as this epoch has them.")] = 1,
) -> None:
    """Show what the model is fed, with the learned tokens marked."""
    if every and row is not None:
        raise ConfigError("--row and --all exclude each other.")
    file, overrides = split_arguments(settings or [], options=("row", "first_only", "pictures", "epoch"))
    first_only = not every and row is None
    for shown in api.show(file, row=row, first_only=first_only, pictures=pictures, epoch=epoch, **overrides):
        if as_json:
            say(json.dumps(asdict(shown, dict_factory=lambda fields: {k: v for k, v in fields if k != "spans"})))
        else:
            printing.print_row(shown)


@app.command(context_settings=TAKES_SETTINGS)
def estimate(
    settings: Settings = None,
    gpus: Annotated[int | None, typer.Option(help="The number of GPUs on all nodes.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GB", help="The memory of each GPU.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, in bytes.")] = False,
) -> None:
    """Say how much memory a run needs per device, and what to change if it does not fit."""
    file, overrides = split_arguments(settings or [], options=("gpus", "gpu_memory"))
    result = api.estimate(file, gpus=gpus, gpu_memory=gpu_memory, **overrides)
    if as_json:
        say(json.dumps(result, default=vars))
    else:
        printing.print_estimate(result)


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that the ranks may go without progress.")] = 30,
) -> None:
    """Test this machine: versions, devices, kernels, communication and known faults.

    The exit code is 2 if torch cannot use the GPU, and 4 if the ranks cannot communicate.
    """
    result = api.doctor(timeout)
    if prints_results() and as_json:
        say(json.dumps(result, default=vars))
    elif prints_results():
        printing.print_doctor(result)
    for finding in result.findings:
        if finding.status == "error":
            raise ConfigError(finding.detail) if finding.name == "GPU" else RankError(finding.detail)


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def eval(
    run: Run = None,
    rows: Annotated[int | None, typer.Option(help="Draw only this many of the held-out rows.")] = None,
    base: Annotated[
        bool | None, typer.Option(help="Evaluate the base model too. That is the default, except with --endpoint.")
    ] = None,
    loss: Annotated[bool, typer.Option(help="Measure the loss too, which takes a pass of its own.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, with all scores and the controls.")] = False,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Score this OpenAI-compatible server too. The URL ends in /v1.")
    ] = None,
    endpoint_model: Annotated[str | None, typer.Option(metavar="NAME", help="One of the server's models.")] = None,
    endpoint_timeout: Annotated[float, typer.Option(help="Seconds that one try may take.")] = api.ENDPOINT_TIMEOUT,
    endpoint_requests: Annotated[int, typer.Option(help="Rows that are sent at once.")] = api.ENDPOINT_REQUESTS,
    overrides: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Score the tuned model on held-out rows, beside its base and two controls.

    The rows are the run's own, or those of eval_dataset=FILE. The answers go into the run's report.
    """
    served: dict[str, Any] = {
        "endpoint": endpoint,
        "endpoint_model": endpoint_model,
        "endpoint_timeout": endpoint_timeout,
        "endpoint_requests": endpoint_requests,
    }
    source, settings = split_arguments(run or [], options=("rows", "base", "loss", *served))
    if overrides:
        settings = merge(overrides, {})
        served = {name: settings.pop(name, value) for name, value in served.items()}
        settings = escaped(settings)
    result = api.eval(source, rows=rows, base=base, loss=loss, **served, **settings)
    if prints_results() and as_json:
        long = "answers", "base_answers", "served_answers"
        fields = {name: value for name, value in vars(result).items() if name not in long}
        say(json.dumps({"rows": len(result.answers)} | fields, default=vars))
    elif prints_results():
        printing.print_eval(result)


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def audit(
    run: Run = None,
    top: Annotated[int, typer.Option(min=0, help="Print this many rows.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, with all rows.")] = False,
    overrides: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Rank labelled rows by how likely the label is wrong.

    The rows are the run's training and held-out rows, or those of dataset=FILE or eval_dataset=FILE.
    """
    source, settings = split_arguments(run or [], options=("top",))
    if overrides:
        settings = escaped(merge(overrides, {}))
    result = api.audit(source, **settings)
    if prints_results() and as_json:
        say(json.dumps(asdict(result), default=str))
    elif prints_results():
        print_audit(result, top)


@app.command()
def compare(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN RUN...", help="Output folders, checkpoints or exports.", show_default=False),
    ],
    data: Annotated[str | None, typer.Option(metavar="NAME", help="One of several common data sets.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
) -> None:
    """Set runs side by side: the settings that differ, and their scores on common rows.

    It reads what eval has stored, and loads no model. Each run is compared with the first.
    """
    result = api.compare(*runs, data=data)
    if as_json:
        say(json.dumps(asdict(result)))
    else:
        print_compare(result)


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def predict(
    run: Run = None,
    input: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A folder, a picture, a quoted pattern or a data file. Repeat it for more."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The question, instead of the one from training.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file, or one to finish.")] = None,
    overrides: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Answer a folder of pictures, or rows without answers, with one JSON line each.

    If it is stopped, the same command goes on where it was.
    """
    source, settings = split_arguments(run or [], options=("input", "prompt", "to"))
    if overrides:
        settings = merge(overrides, {})
        input, prompt, to = (settings.pop(name) for name in ("input", "prompt", "to"))
        settings = escaped(settings)
    if not (input and to):
        raise ConfigError("predict needs --input and --to, as in `seetune predict RUN --input photos --to out.jsonl`.")
    try:
        result = api.predict(source, input=input, prompt=prompt, to=to, **settings)
    except (KeyboardInterrupt, SeetuneError) as error:
        exit_code = getattr(error, "exit_code", 128 + signal.SIGINT)
        if exit_code <= 128 or not prints_results():
            raise
        from seetune.commands.predict.counting import stopped

        raise stopped(to.expanduser(), exit_code) from None
    if prints_results():
        say(str(result.file))


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def correct(
    right: Annotated[str, typer.Option("--answer", help="What the model should say, with boxes as it writes them.")],
    run: Run = None,
    file: Annotated[str | None, typer.Option(metavar="PATH", help="The row's file, as eval and audit name it.")] = None,
    row: Annotated[int | None, typer.Option(min=1, help="The row's number in that file.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A new question, instead of the one from training.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="A path or URL. Repeat it for more.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Instead of corrections in the run's folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
) -> None:
    """Save the right answer to a row, or to a new picture, as a row of a new file.

    Your own files are not changed. The new file's path goes to standard output.
    """
    source, overrides = split_arguments(run or [], options=("answer", "file", "row", "prompt", "image", "to"))
    result = api.correct(source, answer=right, file=file, row=row, prompt=prompt, image=image or [], to=to, **overrides)
    for warning in result.warnings:
        say(f"warning: {warning}", stderr=True)
    how = "in place of an earlier answer" if result.replaced else "a new one"
    say(f"Saved as row {result.row:,} of {result.rows:,}, {how}. To train on it, add the file to dataset.", stderr=True)
    say(json.dumps(asdict(result), default=str) if as_json else str(result.file))


@app.command(context_settings=TAKES_SETTINGS)
def chat(
    run: Run = None,
    image: Annotated[list[str] | None, typer.Option(help="A path or URL. Repeat it for more.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="A path or URL. Repeat it for more.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Answer this and end.")] = None,
) -> None:
    """Ask the tuned model once, or talk to it.

    Answers are greedy. temperature=0.7 samples, and default_system=TEXT sets the system prompt.
    """
    source, overrides = split_arguments(run or [], options=("image", "video", "prompt"))
    conversation = api.Chat(source, **overrides)
    attached = {"image": image or [], "video": video or []}
    if prompt is None:
        converse(conversation, attached)
    else:
        answer(conversation, prompt, attached)


@app.command("api", context_settings=TAKES_SETTINGS, help="Serve, under LLaMA-Factory's name for that.")
@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def serve(
    context: typer.Context,
    run: Run = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on. The default is 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="The default is 8000, and 0 takes a free one.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in requests, instead of its folder's.")] = None,
    base: Annotated[bool, typer.Option(help="Beside an adapter, serve its base model too.")] = True,
    max_concurrent: Annotated[int | None, typer.Option(help="Answer this many requests at once.")] = None,
) -> None:
    """Answer OpenAI's chat API, with the prompts and pixels of training.

    The address goes to standard output once the model is ready. Any host but loopback needs a key, in the variable
    SEETUNE_API_KEY.
    """
    own = ("host", "port", "name", "any_name", "base", "max_concurrent", "on_ready", "stop")
    source, overrides = split_arguments(run or [], options=own)
    options: dict[str, Any] = {"host": host, "port": port, "name": name, "base": base, "max_concurrent": max_concurrent}
    # LLaMA-Factory's server takes any name for its model, and its clients rely on that.
    run_server(source, **options, any_name=context.info_name == "api", on_ready=say, **overrides)


@app.command()
@harmless_output()
def ui(
    folder: Annotated[Path, typer.Argument(help="The folder with your data and your runs.")] = Path(),
    port: Annotated[int | None, typer.Option(help="The default is 7860 or, if that is taken, a free one.")] = None,
    allow: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="A further folder to use. Repeat it for more.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The host name of a proxy that passes requests on.")
    ] = None,
) -> None:
    """Open a local page to see the data, start and watch runs, and judge the answers.

    Its address, with a token, goes to standard output. It reads and writes only under the folders that you name.
    """
    run_ui(folder, port=port, allow=allow or [], allow_host=allow_host or [])


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def deploy(settings: Settings = None) -> None:
    """Serve, with the flags of ms-swift's `swift deploy`."""
    source, options, notes = read_deploy(merge(*split_arguments(settings or [])))
    for note in notes:
        say(f"note: {note.text}", stderr=True)
    run_server(source, **options, on_ready=say)


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def export(
    run: Run = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder.")] = None,
    format: Annotated[
        ExportFormat, typer.Option(case_sensitive=False, help="gguf is for llama.cpp and Ollama.")
    ] = "safetensors",
) -> None:
    """Merge the adapters into a standalone model, and verify it in a fresh process."""
    source, overrides = split_arguments(run or [], options=("to", "format"))
    if is_leader():
        result = api.export(source, to, format, **overrides)
        say(
            f"Exported to {result.folder}, in {result.dtype}. Logits differ by {result.merge_error:.0e} after merging, "
            f"and by {result.reload_error:.0e} after reloading."
        )
        if result.verified:
            say(VERIFIED[result.verified])
        if result.hub_url:
            say(f"Pushed to {result.hub_url}")
        for engine, command in result.commands.items():
            say(f"\nServe it with {engine}:\n  {command}")


@app.command(context_settings=TAKES_SETTINGS)
@harmless_output()
def push(run: Folder = None) -> None:
    """Push a model to a private repository on the Hugging Face hub, and print its address."""
    folder, settings = split_arguments(run or [])
    if folder is None:
        raise ConfigError("push needs a folder, as in `seetune push saves/mine hub_model_id=me/mine`.")
    if is_leader():
        say(api.push(folder, **settings).hub_url)


@app.command()
@harmless_output()
def report(
    run: Annotated[Path, typer.Argument(help="An output folder.", show_default=False)],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Instead of report.html in the folder.")] = None,
) -> None:
    """Write one HTML page about a run, finished or not."""
    if is_leader():
        say(str(api.report(run, to)))


@app.command()
@harmless_output()
def demo(
    output_dir: Annotated[Path, typer.Option(help="Where the data, config and adapter go.")] = Path("saves/demo"),
) -> None:
    """Teach a real model handwritten digits, on whatever device there is."""
    result = run_demo(output_dir)
    say(
        f"Accuracy on {result.test_rows} held-out digits: {result.accuracy_before:.0%} before, "
        f"{result.accuracy_after:.0%} after.\n"
        "The digits are E. Alpaydin's and C. Kaynak's (UCI Machine Learning Repository, CC BY 4.0).\n"
        f"The answers, beside their pictures, are in {output_dir / 'report.html'}.\n"
        f"To train on your own data, copy {output_dir / 'digits.yaml'} and {output_dir / 'data/train.jsonl'}."
    )


@app.command()
def schema() -> None:
    """Print a JSON Schema of config files, for an editor to complete and check keys with."""
    say(json.dumps(json_schema(), indent=2))


def _refuse_foreign(context: typer.Context) -> None:
    raise ConfigError(f"seetune has no `{context.info_name}`. {INSTEAD_OF[str(context.info_name)]}")


for foreign in INSTEAD_OF:
    app.command(foreign, context_settings=TAKES_SETTINGS, hidden=True)(_refuse_foreign)
