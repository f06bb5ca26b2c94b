"""Every setting that seetune honours. Field names are the keys that users write, and defaults are LLaMA-Factory's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    create_model,
)

from seetune.config.datasets import DatasetSpec
from seetune.config.section import Section
from seetune.config.stages import ReferenceSettings, StageSettings, stage_classes
from seetune.config.values import (
    Bits,
    Columns,
    Encoding,
    Fraction,
    Names,
    Options,
    PixelRange,
    Seed,
    Shares,
    Text,
    Word,
)
from seetune.core.parts import PARTS, Mode, Part
from seetune.metrics.table import METRICS

STAGES = stage_classes()
Interval = Annotated[Literal["no", "steps", "epoch"], Word]
THINKING_TEMPLATES = ("qwen3_vl", "qwen3_5", "qwen3_6", "kimi_vl")
"""LLaMA-Factory's templates that give every answer a thinking block."""
FETCHING_KEYS = {"media_timeout", "allow_media_hosts"}
"""The media settings that change no pixel."""
USUAL_ROW_TOKENS = 2048
"""It sizes packs and estimates where `cutoff_len` is unset."""


class ModelSettings(Section):
    """Model"""

    model_name_or_path: Text
    """A folder or a hub name."""
    model_revision: str = "main"
    """The hub branch, tag or commit."""
    model_hub: Annotated[Literal["huggingface", "modelscope"], Word] | None = None
    """Where hub names of models and adapters are looked up. Unset, `USE_MODELSCOPE_HUB=1` selects ModelScope."""
    cache_dir: str | None = None
    """Where hub downloads go."""
    hf_hub_token: str | None = Field(None, exclude=True, repr=False)
    """For private hub models. It is never written to the output folder."""
    ms_hub_token: str | None = Field(None, exclude=True, repr=False)
    """The same for ModelScope."""
    adapter_name_or_path: Names = ()
    """LoRA adapters to start from. The last one goes on training; earlier ones are merged into the model."""
    adapter_folder: str | None = None
    """The sub-folder that holds each adapter."""
    create_new_adapter: bool = False
    """Merge all given adapters and train a new one."""
    quantization_bit: Bits = None
    """QLoRA: hold the frozen language layers in 4 or 8 bits. It needs the `bitsandbytes` extra."""
    quantization_method: Annotated[str, Word] = "bnb"
    """Only `bnb`, also spelled `bitsandbytes`."""
    quantization_type: Annotated[Literal["nf4", "fp4"], Word] = "nf4"
    """The 4-bit format."""
    double_quantization: bool = True
    """With 4 bits, quantize the scales too."""

    def without_adapters(self) -> "ModelSettings":
        """Returns the settings of the base model alone."""
        return self.model_copy(update={"adapter_name_or_path": (), "adapter_folder": None, "create_new_adapter": False})

    @property
    def secrets(self) -> dict[str, Any]:
        return {"hf_hub_token": self.hf_hub_token, "ms_hub_token": self.ms_hub_token}

    @property
    def modelscope_access(self) -> tuple[str | None, str | None, str | None]:
        return self.model_hub, self.cache_dir, self.ms_hub_token

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.model_revision, "cache_dir": self.cache_dir, "token": self.hf_hub_token}


class PromptSettings(Section):
    """Chat template and tokens"""

    template: Annotated[str, Word] | None = None
    """Optional: the checkpoint's own chat template is used. Another family's name is an error."""
    default_system: str | None = None
    """The system prompt of rows that have none. Unset, it is the template's; empty, there is no system turn."""
    strip_text: bool = False
    """Remove the white space around each piece of text, as qwen-vl-finetune does."""
    enable_thinking: bool | None = None
    """True learns an empty thinking block where an answer has none, null only gives it, and false also removes
    thoughts. With a thinking `template`, the default is true."""
    preserve_thinking: bool = False
    """Keep the thoughts of earlier answers where the template, or `mask_history`, would leave them out."""
    add_tokens: Names = ()
    """New ordinary tokens. The embedding and the head then train in full."""
    add_special_tokens: Names = ()
    """The same, marked as special, so that decoding usually leaves them out."""
    resize_vocab: bool = False
    """Grow the embedding if the tokenizer has outgrown it. New tokens do so anyway. It never shrinks."""


class MediaSettings(Section):
    """Images and video"""

    image_max_pixels: PositiveInt | None = None
    """The largest image area. Unset, it is 589,824 for Qwen and Kimi-VL, and the model's own for others."""
    image_min_pixels: PositiveInt = 1024
    """The smallest image area, if above the checkpoint's own."""
    image_size: PositiveInt | None = None
    """Qwen-VL: the side of the square that images are scaled to. SmolVLM: their long side, which is one tile up to
    the tower's own size."""
    pixel_range: PixelRange = None
    """The values that become black and white in pictures of more than 8 bits, such as `0,4095`, or `image` for each
    picture's own. Unset, white is the top of the 8, 10, 12, 14 or 16 bits that a picture uses."""
    video_max_pixels: PositiveInt = 65_536
    """Qwen and Kimi-VL: the largest area of a frame."""
    video_min_pixels: PositiveInt = 256
    """Qwen: the smallest area of a frame, if above the checkpoint's own."""
    video_pixels_per: Annotated[Literal["frame", "model"], Word] = "frame"
    """With `model`, those two limits mean what they do to the model's processor: from Qwen3-VL on, the whole clip."""
    video_fps: PositiveFloat = 2.0
    """Frames taken per second of a video file, and the rate of a list of frames."""
    video_minlen: PositiveInt = 1
    """The fewest frames taken from a video file that has as many."""
    video_maxlen: PositiveInt = 128
    """The most frames taken from a video file."""
    box_tokens: bool | None = None
    """Qwen2-VL and later: write `objects` with box and reference tokens, not as `cat[1, 2, 3, 4]`. Unset, only
    Qwen2-VL does."""
    media_timeout: PositiveFloat = 120
    """Seconds that one download, or the decoding of one video, may take before its row counts as bad."""
    allow_media_hosts: Names = ()
    """Hosts that rows may fetch from although they are not public: a name or an address, with or without a port.
    `*.example.com` is all hosts of that domain, and `*` is any host."""


class RowSettings(Section):
    """How a row is read"""

    columns: Columns = {}
    """For data named by path: the field that holds each column, as in `{prompt: q, images: meta.photo}`. What it
    names wins, and a name that no row has is an error."""
    ignore_columns: Names = ()
    """Fields that are left out on purpose, such as `mask` or `meta.source_image`."""
    prompt: Text | None = None
    """The question for rows that have none, such as captions."""
    box_frame: Annotated[Literal["pixels", "fractions", "thousandths", "model"], Word] | None = None
    """What the numbers of boxes in plain text mean. They are converted, except for `model`."""
    cutoff_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a training row, media included. Unset, nothing is cut, and rows beyond the model's context or
    the memory are left out. Evaluation rows are never cut."""
    on_overlong: Annotated[Literal["trim", "skip", "shrink", "stop"], Word] | None = None
    """What happens to a training row above `cutoff_len`, or else the model's context. Unset, it is `trim` with a
    `cutoff_len` and `skip` without."""
    train_on_prompt: bool = False
    """Learn the prompts' text too."""
    mask_history: bool = False
    """Learn only the last answer of a row."""


class DataSettings(Section):
    """Data"""

    dataset: Names = ()
    """Names from dataset_info.json, paths of files or folders, or patterns. `name@test` is one split or sheet, and
    `name%25` draws a quarter of the rows."""
    eval_dataset: Names = ()
    """The same, for evaluation."""
    folder_splits: bool = True
    """A folder gives only the split that its key asks for. Otherwise it gives all the data files that lie in it."""
    dataset_dir: str = "data"
    """The folder of dataset_info.json."""
    media_dir: str | None = None
    """The base of relative media paths. Unset, it is `dataset_dir`."""
    encoding: Encoding = "utf-8"
    """Of text files without a byte order mark, such as `gbk` or `cp1252`. Nothing is guessed."""
    on_bad_row: Annotated[Literal["stop", "skip"], Word] = "stop"
    """What happens to a row that cannot be used."""
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """With `on_bad_row: skip`, a larger share of bad rows still stops the run."""
    max_samples: PositiveInt | None = None
    """Use only the first rows of each data set."""
    val_size: NonNegativeFloat = 0
    """Rows held out for evaluation: a count from 1 up, else a fraction."""
    split_by: Text = "media"
    """What `val_size` keeps on one side: with `media`, equal rows and rows that share a picture or video; with a
    field's name, rows that have the same value there; with `row`, nothing."""
    eval_on_each_dataset: bool = False
    """Report `eval_<name>_loss` for each data set."""
    mix_strategy: Annotated[Literal["concat", "interleave_under", "interleave_over", "interleave_once"], Word] = (
        "concat"
    )
    """How several data sets make an epoch."""
    interleave_probs: Shares = ()
    """The share of each data set when they are interleaved."""
    packing: bool = False
    """Make a step of that many packs of `cutoff_len` tokens, not that many rows. Without `cutoff_len`, a pack holds
    2,048 tokens or the longest row. Rows never see each other."""
    group_by_media: bool = False
    """Put rows that start with the same image or video in the same step, so that what they share is computed once."""
    disable_shuffling: bool = False
    """Keep the rows in file order."""
    data_seed: Seed | None = None
    """The seed of the row order. Unset, it is `seed`."""
    dataloader_drop_last: bool = False
    """Leave out the last step of an epoch if it is short."""
    dataloader_num_workers: Annotated[int, Field(ge=0)] = 0
    """Threads per rank that decode media. 0 picks a number from the cores."""
    preprocessing_num_workers: Annotated[int, Field(ge=0)] = 0
    """Processes that index the data, at most one per core. 0 uses all cores."""
    overwrite_cache: bool = False
    """Index the data and fetch its URLs again, although nothing has changed."""

    @property
    def split_field(self) -> str | None:
        return None if self.split_by in ("media", "row") else self.split_by


class TuningSettings(Section):
    """What trains"""

    stage: Annotated[Literal[tuple(STAGES)], Word] = "sft"  # type: ignore[valid-type]
    """The training method. `sft` learns the answers of the rows. Every other stage has a section of its own."""
    finetuning_type: Annotated[Literal["lora", "full", "freeze"], Word] = "lora"
    """How the parts that are not frozen train. `freeze` is `full` on a few language layers."""
    train_vision: Annotated[Mode, Word] = "frozen"
    """`frozen`, `lora` or `full`. Unset, it follows `finetuning_type` and `freeze_vision_tower`."""
    train_projector: Annotated[Mode, Word] = "frozen"
    """The same, with `freeze_multi_modal_projector`."""
    train_language: Annotated[Mode, Word] = "lora"
    """The same, with `freeze_language_model`."""
    lora_target: Names = ("all",)
    """Linear layers to adapt, by the end of their path. Each name must match, and each LoRA part must be reached.
    `all` leaves out routed experts; add `experts` for them."""
    lora_rank: PositiveInt = 8
    """The rank of each adapter."""
    lora_alpha: PositiveFloat | None = None
    """The adapters' scale times their rank. Unset, it is twice the rank."""
    lora_dropout: Fraction = 0
    """Dropout on the adapters' input."""
    use_rslora: bool = False
    """Scale by the square root of the rank."""
    use_dora: bool = False
    """Train each layer's magnitude apart from its direction."""
    additional_target: Names = ()
    """Modules that train in full and are saved in the adapter, whatever the freeze keys say."""
    freeze_trainable_layers: int = 2
    """With `freeze`: the last n language layers train, or the first n if negative."""
    freeze_trainable_modules: Names = ("all",)
    """With `freeze`: the modules of those layers that train, such as `mlp`."""
    freeze_extra_modules: Names = ()
    """With `freeze`: modules outside the layers that train too."""
    print_param_status: bool = False
    """List each parameter and whether it trains."""

    @property
    def modes(self) -> dict[Part, Mode]:
        return {part: getattr(self, f"train_{part}") for part in PARTS}

    @property
    def uses_lora(self) -> bool:
        return "lora" in self.modes.values()


class OptimizerSettings(Section):
    """Optimizer"""

    optim: Annotated[
        Literal[
            "adamw_torch_fused",
            "adamw_torch",
            "adamw_hf",
            "adamw",
            "paged_adamw_32bit",
            "adamw_8bit",
            "adamw_bnb_8bit",
            "paged_adamw_8bit",
            "sgd",
        ],
        Word,
    ] = "adamw_torch_fused"
    """`sgd` is plain, those with `8bit` are bitsandbytes' AdamW, and the others are PyTorch's fused AdamW."""
    learning_rate: NonNegativeFloat = 5e-5
    """The peak rate."""
    vision_learning_rate: NonNegativeFloat | None = None
    """The tower's rate. Unset, it is `learning_rate`."""
    projector_learning_rate: NonNegativeFloat | None = None
    """The projector's rate. Unset, it is `learning_rate`."""
    loraplus_lr_ratio: PositiveFloat | None = None
    """LoRA+: the B matrices train at this multiple of their part's rate."""
    adam_beta1: Fraction = 0.9
    """AdamW's decay of the mean."""
    adam_beta2: Fraction = 0.999
    """AdamW's decay of the square."""
    adam_epsilon: PositiveFloat = 1e-8
    """AdamW's floor of the divisor."""
    weight_decay: NonNegativeFloat = 0
    """Applies to matrices, not to biases or norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 switches clipping off."""
    loss_average: Annotated[Literal["token", "sample"], Word] = "token"
    """Whether every learned token of a step weighs the same, or every row."""
    moe_aux_loss_coef: NonNegativeFloat = 0
    """The weight of the routers' balance loss, in models with experts."""

    @property
    def eight_bit(self) -> bool:
        return self.optim.endswith("8bit")

    def rate_of(self, part: Part) -> float:
        own = {"vision": self.vision_learning_rate, "projector": self.projector_learning_rate}.get(part)
        return self.learning_rate if own is None else own


class ScheduleSettings(Section):
    """Schedule"""

    per_device_train_batch_size: PositiveInt = 8
    """A step holds this many rows, times `gradient_accumulation_steps`, times the ranks."""
    gradient_accumulation_steps: PositiveInt = 1
    """Only its product with the batch size changes the update."""
    num_train_epochs: PositiveFloat = 3.0
    """May be fractional."""
    max_steps: int = -1
    """If positive, it wins over `num_train_epochs`."""
    lr_scheduler_type: Annotated[
        Literal[
            "linear",
            "cosine",
            "cosine_with_restarts",
            "polynomial",
            "constant",
            "constant_with_warmup",
            "inverse_sqrt",
            "cosine_with_min_lr",
            "cosine_warmup_with_min_lr",
            "warmup_stable_decay",
        ],
        Word,
    ] = "linear"
    """One of transformers' schedules."""
    lr_scheduler_kwargs: Options = {}
    """That schedule's own arguments."""
    warmup_steps: NonNegativeFloat = 0
    """Steps of warm-up; below 1, a share of the run."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of the run that warms up. It wins over `warmup_steps`."""
    seed: Seed = 42
    """Seeds new weights, dropout, the held-out rows and the row order."""
    max_nonfinite_steps: PositiveInt = 3
    """This many skipped steps in a row end the run."""


class HardwareSettings(Section):
    """Precision, memory and devices"""

    bf16: bool | None = None
    """Compute in bfloat16, with float32 master weights. A GPU does so if no precision is named; false means float32."""
    fp16: bool | None = None
    """The same in float16, with loss scaling. A GPU without bfloat16 does so if no precision is named."""
    pure_bf16: bool = False
    """Keep the trained weights in bfloat16 too."""
    tf32: bool = False
    """Let float32 matrix products use TensorFloat-32."""
    use_cpu: bool = False
    """Stay off the GPUs. Without it, a GPU that torch cannot use is an error."""
    flash_attn: Annotated[Literal["auto", "sdpa", "fa2", "fa3", "disabled", "eager"], Word] = "auto"
    """`disabled` and `eager` select the safe attention kernel. The others leave the choice to seetune."""
    memory_budget: PositiveFloat | None = None
    """GB of tensors per device. Unset, it is 85% of a GPU's free memory, or a rank's share of 60% of the host's."""
    pack_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. Unset, the planner chooses."""
    recompute_layers: Annotated[int, Field(ge=0)] | None = None
    """This many layers, from the first, are computed again in the backward pass. Unset, the planner chooses."""
    feature_cache_size: NonNegativeFloat = 20
    """GB of disk for a frozen tower's features, and at most half of what is free. 0 switches the cache off."""
    torch_compile: bool = False
    """Compile each layer, for any length. It has not been run on a GPU."""
    per_device_eval_batch_size: PositiveInt = 8
    """Rows that are answered at once. Packs for the loss hold this many of the longest row at most. Rows above
    `cutoff_len`, or else 2,048 tokens, come fewer at a time."""
    engine: Annotated[Literal["auto", "torch", "deepspeed"], Word] = "auto"
    """`auto` is DeepSpeed when a `deepspeed` file is given and DeepSpeed is installed, else PyTorch's DDP or FSDP2."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    """What the ranks shard: 1 the optimizer's state, 2 also the gradients, 3 also the weights."""
    offload: Annotated[Literal["none", "cpu"], Word] = "none"
    """Keep what is sharded in host memory."""
    stall_timeout: PositiveFloat = 300
    """Seconds without progress before the run ends. Loading and saving get ten times as long."""

    @property
    def names_precision(self) -> bool:
        return self.bf16 is not None or bool(self.fp16) or self.pure_bf16

    @property
    def safe_attention(self) -> bool:
        return self.flash_attn in ("disabled", "eager")


class OutputSettings(Section):
    """Logging, evaluation and saving"""

    output_dir: Text | None = None
    """Where the run is saved."""
    overwrite_output_dir: bool = False
    """Start again in a folder that already holds a run."""
    resume_from_checkpoint: str | None = None
    """A checkpoint folder. Unset, the newest one in `output_dir` is resumed."""
    force_resume: bool = False
    """Resume although the data or the training settings have changed."""
    do_train: bool = True
    """If false, only evaluate."""
    do_eval: bool = True
    """Evaluate at the end, if there are rows to evaluate on."""
    do_predict: bool = False
    """Answer the evaluation rows at the end, into `generated_predictions.jsonl`."""
    predict_with_generate: bool = False
    """Each evaluation also generates answers and scores them."""
    compute_accuracy: bool = False
    """Each evaluation also reports `teacher_forced_accuracy`."""
    custom_metric: Text | None = None
    """`file.py:function` or `module:function`. It takes an answer and its label, and returns a number."""
    logging_strategy: Interval = "steps"
    """When to log. Skipped steps and the last step are always logged."""
    logging_steps: PositiveFloat | None = None
    """Steps between log lines; below 1, a share of the run. Unset, a run has at least 50 lines or one for every step,
    and they are at most 500 steps apart."""
    logging_first_step: bool = False
    """Log step 1 too."""
    plot_loss: bool = True
    """Draw the loss curves."""
    eval_strategy: Interval = "no"
    """When to evaluate during training."""
    eval_steps: PositiveFloat | None = None
    """Steps between evaluations. Unset, it is `logging_steps` if that is set, or else 500."""
    eval_delay: NonNegativeFloat = 0
    """Steps, or epochs, before the first evaluation."""
    eval_on_start: bool = False
    """Evaluate before the first step too."""
    save_strategy: Interval = "steps"
    """When to write a checkpoint. Unless `no`, the last step has one."""
    save_steps: PositiveFloat = 500
    """Steps between checkpoints; below 1, a share of the run."""
    save_total_limit: PositiveInt | None = None
    """Keep this many checkpoints. The newest and the best always stay."""
    save_only_model: bool = False
    """Leave the optimizer's state out of checkpoints. They cannot be resumed then."""
    load_best_model_at_end: bool = False
    """Save the best checkpoint's weights as the result."""
    metric_for_best_model: str = "loss"
    """Any metric, which is then measured. With `eval_on_each_dataset` it is `<name>_<metric>`."""
    greater_is_better: bool | None = None
    """Whether the best value of that metric is the largest. Unset, it is for all but `loss` and `cer`."""
    early_stopping_steps: PositiveInt | None = None
    """Stop after this many evaluations without a new best."""

    @property
    def evaluates_again(self) -> bool:
        return self.eval_strategy != "no" or self.eval_on_start

    @property
    def seeks_largest(self) -> bool:
        if self.greater_is_better is not None:
            return self.greater_is_better
        smallest = ("loss", *(metric.name for metric in METRICS if not metric.larger_is_better))
        return not any(f"_{self.metric_for_best_model.lower()}".endswith(f"_{name}") for name in smallest)

    def is_best_largest(self, metric: str) -> bool:
        """`greater_is_better` speaks only of the metric that picks the best model."""
        picks = f"_{self.metric_for_best_model}".endswith(f"_{metric}")
        return self.seeks_largest if picks else OutputSettings(metric_for_best_model=metric).seeks_largest


class TrackerSettings(Section):
    """Trackers"""

    report_to: Names = ()
    """`tensorboard`, `wandb`, `swanlab`, or `all` that are installed. A tracker's failure only warns."""
    run_name: str | None = None
    """Unset, it is the output folder's name."""
    project: str | None = None
    """In W&B and SwanLab. Unset, it is their own variable's, or `seetune`."""
    logging_dir: str | None = None
    """Where trackers keep their files. Unset, it is `runs` in the output folder."""
    use_swanlab: bool = False
    """Adds `swanlab` to `report_to`."""
    swanlab_workspace: str | None = None
    """The organisation."""
    swanlab_mode: str | None = None
    """Such as `cloud` or `offline`."""
    swanlab_api_key: str | None = Field(None, exclude=True, repr=False)
    """It is never written to the output folder."""


class GenerationSettings(Section):
    """Generated answers"""

    max_new_tokens: PositiveInt = 1024
    """The longest answer."""
    do_sample: bool | None = None
    """Unset, answers are greedy unless one of the next three is set."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. Unset, it is 0.95."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Unset, it is 0.7."""
    top_k: Annotated[int, Field(ge=0)] | None = None
    """Unset, it is 50. 0 switches it off."""
    num_beams: PositiveInt = 1
    """With more than one, rows are answered one at a time, and not streamed."""
    repetition_penalty: PositiveFloat = 1
    """Above 1, tokens that have come up are less likely."""
    length_penalty: float = 1
    """For beams."""
    infer_dtype: Annotated[Literal["auto", "float16", "bfloat16", "float32"], Word] = "auto"
    """For `eval`, `chat` and `export`. `auto` is the run's precision, or the nearest that the device has. A float16 run
    is exported in the model's own type."""

    @property
    def samples(self) -> bool:
        asked = bool(self.changed("temperature", "top_p", "top_k")) if self.do_sample is None else self.do_sample
        return asked and self.temperature != 0


class ExportSettings(Section):
    """Export"""

    export_dir: Text | None = None
    """Where `export` writes. `--to` sets it."""
    export_size: PositiveFloat = 5
    """GB per weight file."""
    export_device: Annotated[Literal["cpu", "auto"], Word] = "cpu"
    """`auto` merges and verifies on a GPU, if there is one."""


class RunConfig(BaseModel):
    """All settings of a run, checked and grouped into sections. Make one with `from_keys`."""

    model_config = ConfigDict(frozen=True)

    model: ModelSettings
    prompt: PromptSettings
    media: MediaSettings
    rows: RowSettings
    data: DataSettings
    tuning: TuningSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    hardware: HardwareSettings
    output: OutputSettings
    trackers: TrackerSettings
    generation: GenerationSettings
    export: ExportSettings
    reference: ReferenceSettings
    stages: dict[str, SerializeAsAny[StageSettings]]
    """The settings of every stage, by its name. `stage` gives those of the chosen one."""
    train_sets: tuple[DatasetSpec, ...] = ()
    eval_sets: tuple[DatasetSpec, ...] = ()

    @classmethod
    def from_keys(cls, values: Mapping[str, Any]) -> "RunConfig":
        """Sorts the keys into their sections and checks each value. One `ValidationError` lists all that are wrong."""
        sections = dict(_ALL_SECTIONS.model_validate({name: {} for name in SECTIONS} | _by_section(values)))
        stages = {name: sections.pop(name) for name in STAGES}
        return cls(**sections, stages=stages)

    @property
    def stage(self) -> StageSettings:
        return self.stages[self.tuning.stage]

    @property
    def sections(self) -> dict[str, Section]:
        """Every section by its name, those of the stages included."""
        return {name: self.stages[name] if name in STAGES else getattr(self, name) for name in SECTIONS}

    def flat(self) -> dict[str, Any]:
        """Returns every key with its value, as a config file would hold them."""
        dumps = [section.model_dump(mode="json") for section in self.sections.values()]
        return {key: value for dump in dumps for key, value in dump.items()}

    def changed(self, *keys: str) -> list[str]:
        """Returns those of the keys, of any section, whose value is not the default."""
        sections = self.sections
        return [key for key in keys if sections[SECTION_OF[key]].changed(key)]

    def with_model(self, model: ModelSettings) -> "RunConfig":
        return self.model_copy(update={"model": model})

    def with_changes(self, **values: Any) -> "RunConfig":
        """Returns a copy with other values for some keys. The values are not checked."""
        sections = self.sections
        for name, changes in _by_section(values).items():
            sections[name] = sections[name].model_copy(update=changes)
        stages = {name: sections.pop(name) for name in STAGES}
        return self.model_copy(update={**sections, "stages": stages})

    @property
    def evaluation_tokens(self) -> int:
        """The most tokens that evaluation takes at once, unless one row has more."""
        sequences = self.hardware.per_device_eval_batch_size * self.stage.sequences_per_row
        return sequences * (self.rows.cutoff_len or USUAL_ROW_TOKENS)

    @property
    def order_seed(self) -> int:
        return self.schedule.seed if self.data.data_seed is None else self.data.data_seed


def _by_section(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        sections.setdefault(SECTION_OF[key], {})[key] = value
    return sections


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in RunConfig.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
} | STAGES
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}
_ALL_SECTIONS = create_model("Sections", **SECTIONS)  # type: ignore[call-overload]
