"""What the public functions return."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from seetune.core.findings import Account, Finding, Problem


@dataclass(frozen=True)
class TrainResult:
    """The folder and the final metrics of a training run."""

    output_dir: Path
    metrics: dict[str, float]
    """The contents of all_results.json. Empty on a node that does not see rank 0's folder."""
    hub_url: str | None = None
    """The repository, if this process has pushed the result."""


@dataclass(frozen=True)
class TriedReward:
    """What a reward has given to some rows' own solutions, and to an empty answer."""

    name: str
    style: str
    """`built-in`, or the way in which it is called, as `reward_style` names it."""
    rows: int
    solution: float | None
    empty: float | None
    """Both are means. None stands for a reward that applied to none of those rows."""
    warning: str = ""


@dataclass(frozen=True)
class CheckResult:
    """What `check` found in the settings and the data."""

    refusal: str | None
    """Why `train` would stop, or None if it would run."""
    rows_read: int = 0
    rows_kept: int = 0
    problems: list[Problem] = field(default_factory=list)
    """One that belongs to no row has the row 0."""
    datasets: list[Account] = field(default_factory=list)
    lengths: dict[int, int] = field(default_factory=dict)
    """How many rows have up to that many tokens before any cut, and more than half as many."""
    media_tokens: dict[int, int] = field(default_factory=dict)
    """The same for the media tokens of the kept rows that have any."""
    cutoff_that_fits: int = 0
    group_by_media_gain: float = 1.0
    """How many times fewer tokens would be computed with that key."""
    augment: str = ""
    """What `augment` changes, and in how many rows."""
    rewards: list[TriedReward] = field(default_factory=list)


@dataclass(frozen=True)
class ShownRow:
    """One row as the model receives it."""

    dataset: str
    file: str
    row: int
    """Counted from 1 within its file."""
    text: str
    input_ids: list[int]
    labels: list[int]
    """Not shifted. -100 marks a token without loss."""
    image_grid_thw: list[list[int]] | None
    video_grid_thw: list[list[int]] | None
    spans: list[tuple[str, bool]]
    """The text in pieces, each with whether it is learned."""
    pictures: list[str]
    """The files that were written for this row."""
    rejected: "ShownRow | None" = None
    """In a preference pair, the same row with the rejected answer."""
    augmented: str | None = None
    """What `augment` has done to the row's pictures in the epoch that is shown, if anything."""
    media: list[str] = field(default_factory=list, compare=False)
    """The file or URL of each picture and video. A video that is a list of frames is named by its first."""
    is_prompt: bool = False
    """Whether the model learns from its own completions of this text, and from none of its tokens."""
    solution: Any = None
    """What a prompt's completions are checked against, if it has anything."""
    kto_tag: bool | None = None
    """With `stage: kto`, whether the answer is a good one."""


def row_of(sequences: list[ShownRow]) -> ShownRow:
    """Joins a row's sequences. Each holds the next one as `rejected`."""
    first, *others = sequences
    return replace(first, rejected=row_of(others)) if others else first


def sequences_of(shown: ShownRow) -> dict[str, ShownRow]:
    """Returns the row's sequences by their roles. A row's only sequence has an empty role, unless it is marked."""
    sequences = [shown]
    while following := sequences[-1].rejected:
        sequences.append(following)
    only = {True: "good answer", False: "bad answer", None: ""}[shown.kto_tag]
    roles = {1: [only], 2: ["chosen", "rejected"]}.get(
        len(sequences), [f"answer {n + 1}" for n in range(len(sequences))]
    )
    return dict(zip(roles, sequences, strict=True))


@dataclass(frozen=True)
class Alternative:
    """Other settings with which a run would fit into the memory."""

    settings: dict[str, Any]
    """To add to the config."""
    gpus: int
    total: int
    """Bytes per device."""


@dataclass(frozen=True)
class EstimateResult:
    """The memory and the disk space that a run would need."""

    parameters: int
    trainable_parameters: int
    fits: bool
    bytes: dict[str, int]
    """Per device: `weights`, `gradients`, `optimizer`, `activations` and `total`, as `train` would plan it.

    A stage that holds a reference model or a teacher also has `other_models`. One that samples has `sampling`, which
    takes the place of the gradients and the activations, so that the total counts only the larger side.
    """
    least_bytes: int
    """The total of the leanest plan."""
    budget_bytes: int
    gpus: int
    pack_tokens: int
    recomputed_layers: int
    checkpoint_bytes: int
    disk_bytes: int | None
    """For the result and all checkpoints. None without the data, which decides the number of steps."""
    alternatives: list[Alternative]
    """If it does not fit: the nearest settings that do, fastest first."""
    completions_at_once: int = 0
    """So many are sampled together on each device, if the stage samples."""
    key_value_bytes: int = 0
    """The part of `sampling` that holds their keys and values."""
    steps: int | None = None
    """Of the whole run. None without the data."""


@dataclass(frozen=True)
class DoctorResult:
    """What `doctor` found on this machine."""

    versions: dict[str, str | None]
    """None for a package that is not installed."""
    devices: list[str]
    findings: list[Finding]


class Detection(TypedDict):
    """A box with its class."""

    label: str
    """It is empty if the text names no class."""
    bbox: list[float]
    """x1, y1, x2 and y2, in the pixels of the upright file."""
    confidence: NotRequired[float]
    """For a generated box, the geometric mean of its tokens' probabilities."""
    ignored: NotRequired[Literal["difficult", "crowd"]]
    """For a true box, why finding it counts neither for a model nor against it."""


@dataclass(frozen=True)
class Answer:
    """A generated answer to one evaluation row, with the row's label and the scores.

    `loss`, `margin` and `confidence` depend on the batch in their last bits, so they do not make two answers unequal.
    """

    dataset: str
    file: str
    row: int
    prompt: str
    label: str
    """The row's own last answer."""
    predict: str
    scores: dict[str, float]
    """Thoughts are left out of them. `stop_rate` is 0 if the answer was cut off."""
    accepted: list[str] = field(default_factory=list)
    """The row's further right answers. Each score is the best against the label or one of these."""
    media: list[str] = field(default_factory=list)
    """The files of the row's pictures and videos."""
    loss: float | None = field(default=None, compare=False)
    """The mean loss of the row's learned tokens, if it was measured."""
    confidence: float | None = field(default=None, compare=False)
    """The geometric mean of the generated tokens' probabilities."""
    boxes: list[Detection] | None = None
    """The boxes in `predict`, if the task is `boxes`."""
    malformed_boxes: int = 0
    label_boxes: list[Detection] | None = None
    picture_size: list[int] | None = None
    """The width and the height of the file that the boxes are on."""
    without_thoughts: list[str] = field(default_factory=list)
    """`predict`, `label` and the `accepted` answers as they were scored, if any of them has a thought."""
    clips: list[list[float]] = field(default_factory=list)
    """If the row uses a clip of a video: the start and the end in seconds for each of `media`. 0 is the file's end."""
    margin: float | None = field(default=None, compare=False)
    """How sure the model is that a learned token should be another, from 0 to 1. It is measured with `loss`.

    This is the probability of the likeliest token less that of the row's own, at the place where that is largest.
    """


@dataclass(frozen=True)
class EndpointResult:
    """How a server's answers compare with the run's own. A row that it has not answered is not equal."""

    url: str
    """Without any login or query."""
    model: str
    engine: str | None
    """None if it was not recognised."""
    failed: list[Problem]
    """The rows that it has not answered, each with the reason."""
    equal_answers: float
    """The share of the rows in which its answer equals the run's."""
    equal_prompts: float | None
    """The share of its prompts that have as many tokens as the run's. None if it does not count them."""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The 95% interval of each of the server's scores."""
    differences: dict[str, float] = field(default_factory=dict)
    """The server's scores less the run's."""
    difference_intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Their 95% intervals, from the same draws of the rows for both."""
    lost: bool | None = None
    """Whether serving has lost rows or quality. None if something differs, and these rows prove no loss."""
    verdict: str = ""
    causes: dict[str, str] = field(default_factory=dict)
    """The likely causes of the differences by their kinds, each in plain words with its cure."""
    notes: list[str] = field(default_factory=list)
    """What could not be sent or compared as it is."""


@dataclass(frozen=True)
class EvalResult:
    """The metrics and the answers of the tuned model and of its base."""

    tuned: dict[str, float]
    base: dict[str, float]
    """Empty if the base model was not evaluated."""
    answers: list[Answer]
    """The tuned model's, worst first."""
    base_answers: list[Answer]
    """In the same order."""
    trained_on: int | None = None
    """How many of the rows the model was trained on. None if nothing says what it was trained on."""
    shared_pictures: list[str] = field(default_factory=list)
    """The names of the rows' pictures and videos that the model is known to have been trained on."""
    task: str = "text"
    """`text`, `classes`, `boxes` or `json`. It has decided the metrics."""
    controls: dict[str, dict[str, float]] = field(default_factory=dict)
    """The metrics of `constant`, the best single answer, and of `shuffled`, the tuned model on other rows' pictures."""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The 95% interval of each of the tuned model's metrics."""
    other_intervals: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)
    """The same for `base`, `constant` and `shuffled`."""
    distinct_answers: int = 0
    learned: bool | None = None
    """Whether the model beats its controls beyond chance. None if the rows are too few to tell."""
    verdict: str = ""
    warnings: list[str] = field(default_factory=list)
    """In plain words, where the model does no better than a control, and what a server does otherwise."""
    details: dict[str, Any] = field(default_factory=dict)
    """The scores of each of the `classes` or `fields`, and for classes their `confusion`."""
    served: dict[str, float] = field(default_factory=dict)
    """With `endpoint`, the metrics of the server's answers. A row that it has not answered has an empty one."""
    served_answers: list[Answer] = field(default_factory=list)
    """Those answers, in the order of `answers`."""
    endpoint: EndpointResult | None = None
    texts: int = 0
    """With `stage: pt`, the number of texts that were scored. They ask nothing, so there are no answers."""


@dataclass(frozen=True)
class Suspect:
    """A labelled row, with how likely its label is wrong."""

    dataset: str
    file: str
    row: int
    trained_on: bool | None
    """False for a held-out row, and None if nothing says what the model was trained on."""
    media: list[str]
    """The files of the row's pictures and videos."""
    prompt: str
    label: str
    predict: str
    """The model's own answer."""
    score: float
    """From 0 to 1. It orders the rows of one audit, and is no probability."""
    reason: str
    loss: float
    margin: float
    """As in `Answer`."""
    disagreement: float
    """From 0 if the model's answer is right by the label, to 1 if they have nothing in common."""
    confidence: float | None = None
    boxes: list[Detection] | None = None
    label_boxes: list[Detection] | None = None
    picture_size: list[int] | None = None
    clips: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found in the labels."""

    suspects: list[Suspect]
    """All rows. The one whose label is most likely wrong comes first."""
    conflicts: list[list[Suspect]]
    """The groups of rows that ask the same about the same pictures, and have no right answer in common."""
    warnings: list[str]
    file: Path | None
    """Where this is stored. None if the model has no folder and no output_dir was given."""


@dataclass(frozen=True)
class ComparedScore:
    """One run's value of a metric, on the rows that all runs have."""

    value: float
    interval: tuple[float, float] | None
    """The 95% interval, from a bootstrap over the rows."""
    difference: float | None = None
    """This value less the first run's. None for the first run, like the next two."""
    difference_interval: tuple[float, float] | None = None
    verdict: Literal["better", "worse", "not told apart"] | None = None


@dataclass(frozen=True)
class CompareResult:
    """Runs side by side. Each list that has an entry for every run is in the order of `runs`."""

    runs: list[str]
    settings: dict[str, list[Any]]
    """Each run's value of the keys that differ, and of `step`, at which its weights were saved."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Why the scores may mislead, or why there are none."""
    commands: list[str] = field(default_factory=list)
    """If some runs lack rows, the `eval` commands that give them more of those."""
    data: str | None = None
    """The first run's name for the data set that the common rows are from."""
    rows: int = 0
    trained_on: list[int | None] = field(default_factory=list)
    """How many of the common rows each model was trained on. None if that is not known."""
    scores: dict[str, list[ComparedScore]] = field(default_factory=dict)
    """By metric."""
    verdicts: list[str] = field(default_factory=list)
    """For each run after the first, a sentence on how it compares with the first."""
    disagreements: list[list[Answer]] = field(default_factory=list)
    """Each run's answer, for the few rows on which their scores lie furthest apart."""


@dataclass(frozen=True)
class PredictResult:
    """The file that `predict` has written, and the counts of its lines, with those from before a resume."""

    file: Path
    rows: int
    errors: int
    """The lines that have an `error`."""
    cut_off: int
    """The answers that `max_new_tokens` has ended."""


@dataclass(frozen=True)
class CorrectResult:
    """Where `correct` has saved a row."""

    file: Path
    row: int
    """Its number in that file."""
    rows: int
    """All that the file has now."""
    replaced: bool
    """Whether it has taken the place of an earlier answer to the same question."""
    warnings: list[str]


ExportFormat = Literal["safetensors", "gguf"]
Verified = Literal["tensors", "llama-server"]
"""With `tensors`, the files read back and account for every tensor. With `llama-server`, that server was compared
with the merged model too."""


@dataclass(frozen=True)
class ServerCheck:
    """What llama-server made of a GGUF export. The keys name the probes, such as "a large picture"."""

    prompt_tokens: dict[str, tuple[int, int]]
    """The tokens of llama-server's prompt, and those of training's."""
    log_prob_errors: dict[str, float]
    """The largest difference from the merged model among the log-probabilities of the 20 likeliest first tokens."""


@dataclass(frozen=True)
class ExportResult:
    """The folder of an export, and how exactly it matches the trained model."""

    folder: Path
    dtype: str
    """The type of the weights. For a GGUF export, it is the value of `gguf_type`."""
    merge_error: float
    """The relative difference between the logits before and after the adapters were merged."""
    reload_error: float
    """The same between the merged model and the folder, as a fresh process loads it."""
    hub_url: str | None = None
    """The repository, if the export was pushed."""
    commands: dict[str, str] = field(default_factory=dict)
    """For each serving engine that can run the export, the line for the shell that starts it."""
    format: ExportFormat = "safetensors"
    verified: Verified | None = None
    """The level that the checks of a GGUF export reached."""
    server_check: ServerCheck | None = None
    """The figures from llama-server, if it gave any. They are there whether or not they reached its level."""


@dataclass(frozen=True)
class PushResult:
    """Where a model was pushed, and what was sent."""

    hub_url: str
    commit: str
    private: bool
    files: list[str]


@dataclass(frozen=True)
class DemoResult:
    """The accuracy of the demo's model before and after training."""

    accuracy_before: float
    accuracy_after: float
    test_rows: int
