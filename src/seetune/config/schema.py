"""Every setting that seetune honours, in sections by who reads it. The keys of a stage are in `stages`.

Field names are the keys that users write, and the defaults are LLaMA-Factory's. docs/keys.md is made from the
docstrings.
"""

from collections.abc import Mapping
from inspect import get_annotations
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, create_model

from seetune.config.answer_schema import SchemaText
from seetune.config.augment import Strengths
from seetune.config.datasets import Columns, DatasetSpec
from seetune.config.section import Section
from seetune.config.stages import stage_classes
from seetune.config.stages.base import ReferenceSettings, StageSettings
from seetune.config.values import Bits, Encoding, Fraction, Joined, Names, Options, PixelRange, Seed, Shares, Text, Word
from seetune.core.conversation import BoxFrame
from seetune.core.hubs import model_source
from seetune.core.parts import PARTS, Mode, Part
from seetune.metrics.table import METRICS

STAGES = stage_classes()
Interval = Annotated[Literal["no", "steps", "epoch"], Word]
GgufType = Literal[
    "f16", "bf16", "f32", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"
]
THINKING_TEMPLATES = ("qwen3", "qwen3_omni", "qwen3_vl", "qwen3_5", "qwen3_6", "kimi_vl")
"""LLaMA-Factory's templates that give every answer a thinking block."""
TEXT_TEMPLATES = ("qwen3", "qwen3_nothink", "qwen3_omni", "qwen3_omni_nothink", "qwen3_5", "qwen3_5_nothink", "qwen3_6")
"""Those whose rules for thinking also hold for a model without a family of its own, such as a text model."""
FETCHING_KEYS = {"media_timeout", "allow_media_hosts"}
"""The media settings that change no pixel."""
USUAL_ROW_TOKENS = 2048
"""The length of a row that packs and estimates assume if `cutoff_len` is unset."""


class ModelSettings(Section):
    """Model. These keys name the weights to start from: the model, its adapters and its quantization."""

    model_name_or_path: Text
    """The folder of the model, or its name on a hub."""
    model_revision: str = "main"
    """The branch, tag or commit of the model on its hub."""
    model_hub: Annotated[Literal["huggingface", "modelscope"], Word] | None = None
    """The hub on which models and adapters are looked up. If it is unset, the hub is Hugging Face, or ModelScope with
    `USE_MODELSCOPE_HUB=1`."""
    cache_dir: str | None = None
    """The folder for downloads from a hub."""
    hf_hub_token: str | None = Field(None, exclude=True, repr=False)
    """The access token for private models on Hugging Face. It is never written to the output folder."""
    ms_hub_token: str | None = Field(None, exclude=True, repr=False)
    """The access token for private models on ModelScope. It is never written to the output folder."""
    adapter_name_or_path: Names = ()
    """The LoRA adapters to start from. The last one is trained further, and earlier ones are merged into the model."""
    adapter_folder: str | None = None
    """The sub-folder that holds each adapter."""
    create_new_adapter: bool = False
    """Merges all the given adapters into the model, and trains a new one."""
    quantization_bit: Bits = None
    """Loads the frozen layers of the language model in 4 or 8 bits, as in QLoRA. It needs the `bitsandbytes` extra."""
    quantization_method: Annotated[str, Word] = "bnb"
    """The quantization library. The only one is `bnb`, which may also be written `bitsandbytes`."""
    quantization_type: Annotated[Literal["nf4", "fp4"], Word] = "nf4"
    """The number format of 4-bit weights."""
    double_quantization: bool = True
    """Also quantizes the scales of 4-bit weights."""

    def without_adapters(self) -> "ModelSettings":
        return self.model_copy(update={"adapter_name_or_path": (), "adapter_folder": None, "create_new_adapter": False})

    def base_location(self, with_weights: bool) -> str:
        """Returns the base model's folder, or its name on the Hugging Face hub. One on ModelScope is fetched."""
        name, revision = self.model_name_or_path, self.model_revision
        return model_source(name, self.model_hub, self.cache_dir, self.ms_hub_token, revision, with_weights)

    @property
    def secrets(self) -> dict[str, Any]:
        return {"hf_hub_token": self.hf_hub_token, "ms_hub_token": self.ms_hub_token}

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.model_revision, "cache_dir": self.cache_dir, "token": self.hf_hub_token}


class PromptSettings(Section):
    """Chat template and tokens. These keys decide how a conversation is written as tokens."""

    template: Annotated[str, Word] | None = None
    """The name of a LLaMA-Factory template. You can leave it out, because the model's own chat template is used. The
    name of another model family is an error."""
    default_system: str | None = None
    """The system prompt for rows that have none. If it is unset, the chat template's is used. If it is empty, there is
    no system turn."""
    strip_text: bool = False
    """Removes the white space around each piece of text, as qwen-vl-finetune does."""
    enable_thinking: bool | None = None
    """Decides what happens to an answer without a thinking block. With true, an empty block is added and learned. With
    null, it is added and not learned. With false, it is not learned, and the thoughts of other answers are removed.
    With a thinking `template`, the default is true."""
    preserve_thinking: bool = False
    """Keeps the thoughts of earlier answers where the chat template or `mask_history` would leave them out."""
    add_tokens: Names = ()
    """Ordinary tokens to add to the vocabulary. The input embedding and the output layer are then trained in full."""
    add_special_tokens: Names = ()
    """Special tokens to add to the vocabulary, in the same way as `add_tokens`. Decoding usually leaves special tokens
    out."""
    resize_vocab: bool = False
    """Enlarges the embedding if the tokenizer has more tokens than it has rows. Added tokens enlarge it without this
    key. It is never made smaller."""


class MediaSettings(Section):
    """Images and video. These keys decide how images and videos are fetched, sampled and scaled."""

    image_max_pixels: PositiveInt | None = None
    """The largest area of an image, in pixels. If it is unset, it is 589,824 for Qwen and Kimi-VL, and the model's own
    limit for other models."""
    image_min_pixels: PositiveInt = 1024
    """The smallest area of an image, in pixels. It applies if it is above the model's own minimum."""
    image_size: PositiveInt | None = None
    """For Qwen-VL, the side of the square that images are scaled to. For SmolVLM, the long side of an image, which is
    one tile if it fits the vision encoder's input size."""
    pixel_range: PixelRange = None
    """The values that become black and white in images with more than 8 bits, such as `0,4095`. The value `image` uses
    each image's own range. If it is unset, white is the largest value of the 8, 10, 12, 14 or 16 bits that an image
    uses."""
    video_max_pixels: PositiveInt = 65_536
    """The largest area of a video frame, in pixels, for Qwen and Kimi-VL."""
    video_min_pixels: PositiveInt = 256
    """The smallest area of a video frame, in pixels, for Qwen. It applies if it is above the model's own minimum."""
    video_pixels_per: Annotated[Literal["frame", "model"], Word] = "frame"
    """With `model`, the two limits above mean what they mean to the model's processor. From Qwen3-VL on, they then
    limit the whole video, not each frame."""
    video_fps: PositiveFloat = 2.0
    """The number of frames taken per second of a video file. It is also the frame rate of a list of frames."""
    video_minlen: PositiveInt = 1
    """The smallest number of frames taken from a video file, if it has that many."""
    video_maxlen: PositiveInt = 128
    """The largest number of frames taken from a video file."""
    box_tokens: bool | None = None
    """Writes `objects` with box and reference tokens, not as `cat[1, 2, 3, 4]` or, for `<object-list>`, as JSON. It is
    for Qwen2-VL and later models. If it is unset, only Qwen2-VL uses the tokens."""
    box_format: Literal["own", "list"] = "own"
    """How Gemma 4, PaliGemma, GLM-V and InternVL write a box: in their `own` format, or as a `list` of x1, y1, x2, y2
    in thousandths."""
    media_timeout: PositiveFloat = 120
    """The number of seconds that one download, or the decoding of one video, may take before its row counts as bad."""
    allow_media_hosts: Names = ()
    """The hosts that media may be fetched from although they are not public. Each is a name or an address, with or
    without a port. `*.example.com` allows all hosts of that domain, and `*` allows any host. `serve` fetches only
    from these hosts, public or not."""


class RowSettings(Section):
    """Rows. These keys decide how one row is read, how long it may be and which of its tokens are learned."""

    columns: Columns = {}
    """The field that holds each column, as in `{prompt: q, images: meta.photo}`, for data that is named by its path.
    These fields win over the usual names. A field that no row has is an error."""
    ignore_columns: Names = ()
    """The fields that are left out on purpose, such as `mask` or `meta.source_image`."""
    prompt: Text | None = None
    """The question for rows that have none, such as captions. It replaces the default question of labelled pictures."""
    classes: Names = ()
    """The classes to keep from labelled pictures. Boxes of other classes are dropped, and so are pictures of other
    classes. If it is unset, all classes are kept."""
    box_frame: Annotated[BoxFrame, Word] | None = None
    """The unit of the box coordinates that rows have in plain text. They are converted to the model's own unit, unless
    the value is `model`."""
    cutoff_len: Annotated[int, Field(ge=2)] | None = None
    """The largest number of tokens in a training row, including its images and videos. If it is unset, nothing is cut,
    and rows that exceed the model's context or the memory are left out. Evaluation rows are never cut."""
    on_overlong: Annotated[Literal["trim", "skip", "shrink", "stop"], Word] | None = None
    """Decides what happens to a training row that is longer than `cutoff_len`, or than the model's context without that
    key. If it is unset, it is `trim` with a `cutoff_len` and `skip` without one."""
    train_on_prompt: bool = False
    """Computes the loss on the text of the prompts too."""
    mask_history: bool = False
    """Computes the loss only on the last answer of a row."""


class DataSettings(Section):
    """Data sets. These keys choose the data sets, the rows that are held out, and the order of the rows."""

    dataset: Names = ()
    """The training data: names from dataset_info.json, paths of files or folders, or patterns. `name@test` takes one
    split or sheet, and `name%25` draws a quarter of the rows."""
    eval_dataset: Names = ()
    """The evaluation data, written in the same way as `dataset`."""
    folder_splits: bool = True
    """Reads only the training split of a folder under `dataset`, and only its test or validation split under
    `eval_dataset`. With false, all data files in the folder are read."""
    dataset_dir: str = "data"
    """The folder that holds dataset_info.json."""
    media_dir: str | None = None
    """The folder in which relative paths of images and videos start. If it is unset, it is `dataset_dir`."""
    encoding: Encoding = "utf-8"
    """The encoding of text files without a byte order mark, such as `gbk` or `cp1252`. It is never guessed."""
    on_bad_row: Annotated[Literal["stop", "skip"], Word] = "stop"
    """Decides what happens to a row that cannot be used."""
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The largest share of bad rows that `on_bad_row: skip` accepts. A larger share stops the run."""
    max_samples: PositiveInt | None = None
    """Uses only this many rows from the start of each data set."""
    val_size: NonNegativeFloat = 0
    """The rows that are held out for evaluation. A value below 1 is a fraction, and any other value is a number of
    rows."""
    split_by: Text = "media"
    """Decides which rows `val_size` keeps together in training or in evaluation. With `media`, these are equal rows and
    rows that share an image or a video. With a field's name, they are rows with the same value in that field. With
    `row`, each row is drawn by itself."""
    eval_on_each_dataset: bool = False
    """Reports `eval_<name>_loss` for each data set."""
    mix_strategy: Annotated[Literal["concat", "interleave_under", "interleave_over", "interleave_once"], Word] = (
        "concat"
    )
    """Decides how several data sets are combined into an epoch."""
    interleave_probs: Shares = ()
    """The share of each data set when they are interleaved."""
    packing: bool = False
    """Counts the batch size in packs of `cutoff_len` tokens, not in rows. Without `cutoff_len`, a pack holds 2,048
    tokens or the longest row. Rows never attend to each other. With `stage: pt`, it is on unless it is set."""
    group_by_media: bool = False
    """Puts rows that start with the same image or video into the same step, so that their common prefix is computed
    once."""
    augment: Strengths = {}
    """The random changes to the pictures of training rows: `hflip`, `vflip`, `crop`, `scale`, `rotate`, `color`, `blur`
    and `jpeg`. Each may have a strength, as in `hflip,rotate=5`. Boxes and points follow their picture."""
    disable_shuffling: bool = False
    """Trains on the rows in the order of their files."""
    data_seed: Seed | None = None
    """The seed for the order of the rows and for `augment`. If it is unset, it is `seed`."""
    dataloader_drop_last: bool = False
    """Leaves out the last step of an epoch if it is incomplete."""
    dataloader_num_workers: Annotated[int, Field(ge=0)] = 0
    """The number of threads per rank that decode images and videos. With 0, it follows from the number of cores."""
    preprocessing_num_workers: Annotated[int, Field(ge=0)] = 0
    """The number of processes that index the data, at most one per core. With 0, all cores are used."""
    overwrite_cache: bool = False
    """Indexes the data and fetches its URLs again, even if nothing has changed."""

    @property
    def split_field(self) -> str | None:
        return None if self.split_by in ("media", "row") else self.split_by


class TuningSettings(Section):
    """What is trained. These keys choose the training method, and the parts of the model that it changes."""

    stage: Annotated[Literal[tuple(STAGES)], Word] = "sft"  # type: ignore[valid-type]
    """The training method. `sft` is supervised fine-tuning. The keys of the other stages are in their own sections
    below."""
    finetuning_type: Annotated[Literal["lora", "full", "freeze"], Word] = "lora"
    """Decides how the parts that are not frozen are trained. `freeze` trains a few layers of the language model in
    full."""
    train_vision: Annotated[Mode, Word] = "frozen"
    """Decides how the vision encoder is trained: `frozen`, `lora` or `full`. If it is unset, it follows
    `finetuning_type` and `freeze_vision_tower`."""
    train_projector: Annotated[Mode, Word] = "frozen"
    """Decides how the projector is trained. If it is unset, it follows `finetuning_type` and
    `freeze_multi_modal_projector`."""
    train_language: Annotated[Mode, Word] = "lora"
    """Decides how the language model is trained. If it is unset, it follows `finetuning_type` and
    `freeze_language_model`."""
    lora_target: Names = ("all",)
    """The linear layers that get an adapter, named by the end of their path. Each name must match a layer, and each
    part that uses LoRA must get one. `all` leaves out routed experts; add `experts` to include them."""
    lora_rank: PositiveInt = 8
    """The rank of each adapter."""
    lora_alpha: PositiveFloat | None = None
    """LoRA's alpha. An adapter's output is scaled by alpha divided by the rank. If it is unset, it is twice the
    rank."""
    lora_dropout: Fraction = 0
    """The dropout probability on the input of each adapter."""
    use_rslora: bool = False
    """Divides alpha by the square root of the rank, as rank-stabilized LoRA does."""
    use_dora: bool = False
    """Trains the magnitude of each adapted layer separately from its direction, as DoRA does."""
    additional_target: Names = ()
    """The modules that are trained in full and saved with the adapter, even if their part is frozen."""
    freeze_trainable_layers: int = 2
    """With `freeze`, this many of the language model's last layers are trained. A negative number means its first
    layers."""
    freeze_trainable_modules: Names = ("all",)
    """With `freeze`, these modules of those layers are trained, such as `mlp`."""
    freeze_extra_modules: Names = ()
    """With `freeze`, these modules outside the layers are trained too."""
    print_param_status: bool = False
    """Lists each parameter and whether it is trained."""

    @property
    def modes(self) -> dict[Part, Mode]:
        return {part: getattr(self, f"train_{part}") for part in PARTS}

    @property
    def uses_lora(self) -> bool:
        return "lora" in self.modes.values()


class OptimizerSettings(Section):
    """Optimizer. These keys set the optimizer, the learning rates and the weighting of the loss."""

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
    """The optimizer. `sgd` is plain SGD, the names with `8bit` are bitsandbytes' 8-bit AdamW, and all others are
    PyTorch's fused AdamW."""
    learning_rate: NonNegativeFloat = 5e-5
    """The peak learning rate. With `stage: grpo`, the default is 1e-5 for LoRA and 1e-6 for full tuning."""
    vision_learning_rate: NonNegativeFloat | None = None
    """The learning rate of the vision encoder. If it is unset, it is `learning_rate`."""
    projector_learning_rate: NonNegativeFloat | None = None
    """The learning rate of the projector. If it is unset, it is `learning_rate`."""
    loraplus_lr_ratio: PositiveFloat | None = None
    """Trains the B matrices of LoRA at this multiple of their part's learning rate, as LoRA+ does."""
    adam_beta1: Fraction = 0.9
    """AdamW's decay rate for the first moment."""
    adam_beta2: Fraction = 0.999
    """AdamW's decay rate for the second moment."""
    adam_epsilon: PositiveFloat = 1e-8
    """The small number that AdamW adds to its denominator."""
    weight_decay: NonNegativeFloat = 0
    """The weight decay. It applies to matrices, not to biases or normalization layers."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clips the gradient to this norm. The value 0 switches clipping off."""
    loss_average: Annotated[Literal["token", "sample"], Word] = "token"
    """With `token`, every learned token of a step has the same weight in the loss. With `sample`, every row has."""
    moe_aux_loss_coef: NonNegativeFloat = 0
    """The weight of the routers' load-balancing loss, in mixture-of-experts models."""

    @property
    def eight_bit(self) -> bool:
        return self.optim.endswith("8bit")

    def rate_of(self, part: Part) -> float:
        own = {"vision": self.vision_learning_rate, "projector": self.projector_learning_rate}.get(part)
        return self.learning_rate if own is None else own


class ScheduleSettings(Section):
    """Schedule. These keys set the size and the number of the steps, and the learning rate over time."""

    per_device_train_batch_size: PositiveInt = 8
    """The batch size. A step has this many rows, times `gradient_accumulation_steps`, times the number of ranks."""
    gradient_accumulation_steps: PositiveInt = 1
    """Multiplies the batch size. Only the product of the two changes the update."""
    num_train_epochs: PositiveFloat = 3.0
    """The number of epochs. It may be a fraction."""
    max_steps: int = -1
    """The number of steps. If it is positive, it wins over `num_train_epochs`."""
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
    """The learning rate schedule, by its name in transformers."""
    lr_scheduler_kwargs: Options = {}
    """The arguments of that schedule."""
    warmup_steps: NonNegativeFloat = 0
    """The number of warm-up steps. A value below 1 is a share of the run."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of the run that is warm-up. It wins over `warmup_steps`."""
    seed: Seed = 42
    """The seed for new weights, dropout, the held-out rows, the order of the rows and sampled answers. With the same
    seed, `chat` and `eval` sample the same answers again."""
    max_nonfinite_steps: PositiveInt = 3
    """A step with a NaN or infinite value is skipped. This many skipped steps in a row end the run."""


class HardwareSettings(Section):
    """Precision, memory and devices. These keys set the number format, the use of memory and the sharding."""

    bf16: bool | None = None
    """Computes in bfloat16, with float32 master weights. A GPU does so if no precision is named. With false, the run
    computes in float32."""
    fp16: bool | None = None
    """Computes in float16, with float32 master weights and loss scaling. A GPU without bfloat16 does so if no precision
    is named."""
    pure_bf16: bool = False
    """Keeps the trained weights in bfloat16 too, without master weights."""
    tf32: bool = False
    """Lets float32 matrix multiplications use TensorFloat-32."""
    use_cpu: bool = False
    """Runs on the CPU even if there is a GPU. Without this key, a GPU that torch cannot use is an error."""
    flash_attn: Annotated[Literal["auto", "sdpa", "fa2", "fa3", "disabled", "eager"], Word] = "auto"
    """The values `disabled` and `eager` select the safe attention kernel. All other values leave the choice to
    seetune."""
    memory_budget: PositiveFloat | None = None
    """The memory for tensors on each device, in GB. If it is unset, it is 85% of a GPU's free memory, or a rank's share
    of 60% of the host's memory."""
    pack_tokens: PositiveInt | None = None
    """The largest number of tokens in one forward pass. If it is unset, the memory planner chooses it."""
    recompute_layers: Annotated[int, Field(ge=0)] | None = None
    """The number of layers, from the first, that use activation checkpointing and are computed again in the backward
    pass. If it is unset, the memory planner chooses it."""
    feature_cache_size: NonNegativeFloat = 20
    """The disk space for the outputs of a frozen vision encoder, in GB. At most half of the free space is used. The
    value 0 switches the cache off."""
    torch_compile: bool = False
    """Compiles each layer, for any sequence length. This has not been run on a GPU."""
    per_device_eval_batch_size: PositiveInt = 8
    """The number of rows that are answered at once. A pack for the evaluation loss holds at most this many times the
    longest row. Fewer rows are taken at once if they are longer than `cutoff_len`, or than 2,048 tokens without that
    key."""
    engine: Annotated[Literal["auto", "torch", "deepspeed"], Word] = "auto"
    """The library that distributes the training. `auto` is DeepSpeed if a `deepspeed` file is given and DeepSpeed is
    installed. Otherwise it is PyTorch's DDP or FSDP2."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    """Decides what is sharded across the ranks. Stage 1 shards the optimizer's state, 2 also the gradients, and 3 also
    the weights."""
    offload: Annotated[Literal["none", "cpu"], Word] = "none"
    """With `cpu`, everything that is sharded is kept in host memory."""
    stall_timeout: PositiveFloat = 300
    """The number of seconds without progress after which the run ends. Loading and saving get ten times as long."""

    @property
    def names_precision(self) -> bool:
        return self.bf16 is not None or bool(self.fp16) or self.pure_bf16

    @property
    def safe_attention(self) -> bool:
        return self.flash_attn in ("disabled", "eager")


class OutputSettings(Section):
    """Logging, evaluation and saving. These keys say when the run logs, evaluates and saves, and where to."""

    output_dir: Text | None = None
    """The folder in which the run is saved."""
    overwrite_output_dir: bool = False
    """Starts from the beginning in a folder that already holds a run."""
    resume_from_checkpoint: str | None = None
    """The checkpoint folder to resume from. If it is unset, the newest checkpoint in `output_dir` is resumed."""
    force_resume: bool = False
    """Resumes even if the data or the training settings have changed."""
    do_train: bool = True
    """With false, the run only evaluates."""
    do_eval: bool = True
    """Evaluates at the end of the run, if there are evaluation rows."""
    do_predict: bool = False
    """Generates answers for the evaluation rows at the end of the run, and writes them to
    `generated_predictions.jsonl`."""
    predict_with_generate: bool = False
    """Makes each evaluation also generate answers and score them."""
    compute_accuracy: bool = False
    """Makes each evaluation also report `teacher_forced_accuracy`."""
    task: Annotated[Literal["auto", "text", "classes", "boxes", "json"], Word] = "auto"
    """The kind of the answers, which decides the metrics and what the report shows. `auto` tells it from the rows."""
    custom_metric: Joined | None = None
    """Your own metrics, each as `file.py:function` or `module:function`, or in Python as the function itself. Each
    takes an answer and its label, or all `answers` and their labels. It returns a number or a mapping of numbers."""
    logging_strategy: Interval = "steps"
    """Decides when the loss is logged. Skipped steps and the last step are always logged."""
    logging_steps: PositiveFloat | None = None
    """The number of steps between log lines. A value below 1 is a share of the run. If it is unset, a run has at least
    50 lines or one for every step, and they are at most 500 steps apart."""
    logging_first_step: bool = False
    """Logs step 1 too."""
    plot_loss: bool = True
    """Draws the loss curves as PNG files."""
    eval_strategy: Interval = "no"
    """Decides when the model is evaluated during training."""
    eval_steps: PositiveFloat | None = None
    """The number of steps between evaluations. If it is unset, it is `logging_steps` if that is set, and otherwise
    500."""
    eval_delay: NonNegativeFloat = 0
    """The number of steps or epochs before the first evaluation."""
    eval_on_start: bool = False
    """Evaluates before the first step too."""
    save_strategy: Interval = "steps"
    """Decides when a checkpoint is written. Unless it is `no`, the last step gets one too."""
    save_steps: PositiveFloat = 500
    """The number of steps between checkpoints. A value below 1 is a share of the run."""
    save_total_limit: PositiveInt | None = None
    """The number of checkpoints to keep. The newest and the best are always kept."""
    save_only_model: bool = False
    """Leaves the optimizer's state out of checkpoints. They cannot be resumed then."""
    load_best_model_at_end: bool = False
    """Saves the weights of the best checkpoint as the result."""
    metric_for_best_model: str = "loss"
    """The metric that picks the best checkpoint. Every evaluation then measures it. With `eval_on_each_dataset`, write
    it as `<name>_<metric>`. With `stage: grpo`, it is `reward` if it is unset."""
    greater_is_better: bool | None = None
    """Says whether a larger value of that metric is better. If it is unset, it is true for all metrics except `loss`,
    `perplexity` and `cer`."""
    early_stopping_steps: PositiveInt | None = None
    """Stops the run after this many evaluations without a new best value."""

    @property
    def evaluates_again(self) -> bool:
        return self.eval_strategy != "no" or self.eval_on_start

    @property
    def seeks_largest(self) -> bool:
        if self.greater_is_better is not None:
            return self.greater_is_better
        smallest = ("loss", "perplexity", *(metric.name for metric in METRICS if not metric.larger_is_better))
        return not any(f"_{self.metric_for_best_model.lower()}".endswith(f"_{name}") for name in smallest)

    def is_best_largest(self, metric: str) -> bool:
        """Returns whether a larger value is better. `greater_is_better` holds only for `metric_for_best_model`."""
        picks = f"_{self.metric_for_best_model}".endswith(f"_{metric}")
        return self.seeks_largest if picks else OutputSettings(metric_for_best_model=metric).seeks_largest


class TrackerSettings(Section):
    """Trackers. These keys choose the experiment trackers that receive the logged values."""

    report_to: Names = ()
    """The trackers to use: `tensorboard`, `wandb`, `swanlab`, or `all` for those that are installed. A tracker that
    fails only causes a warning."""
    run_name: str | None = None
    """The name of the run in the trackers. If it is unset, it is the name of the output folder."""
    project: str | None = None
    """The project in W&B and SwanLab. If it is unset, it is taken from their own environment variable, and otherwise it
    is `seetune`."""
    logging_dir: str | None = None
    """The folder in which trackers keep their files. If it is unset, it is `runs` in the output folder."""
    use_swanlab: bool = False
    """Adds `swanlab` to `report_to`."""
    swanlab_workspace: str | None = None
    """The workspace, or organisation, in SwanLab."""
    swanlab_mode: str | None = None
    """The mode of SwanLab, such as `cloud` or `offline`."""
    swanlab_api_key: str | None = Field(None, exclude=True, repr=False)
    """The API key for SwanLab. It is never written to the output folder."""


class GenerationSettings(Section):
    """Generated answers. These keys decide how the model generates an answer."""

    max_new_tokens: PositiveInt = 1024
    """The largest number of tokens in an answer. With `stage: grpo`, it is `max_completion_length` if it is unset."""
    do_sample: bool | None = None
    """Samples the answers. If it is unset, decoding is greedy unless `temperature`, `top_p` or `top_k` is set."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. The value 0 means greedy decoding. If it is unset, sampling uses 0.95. `top_p` and
    `top_k` apply too, even if they are unset. In a training file of a stage that samples, it sets
    `rollout_temperature`, and applies to answers only with `do_sample: true`."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Samples from the most likely tokens whose probabilities add up to this value. If it is unset, sampling uses
    0.7."""
    top_k: Annotated[int, Field(ge=0)] | None = None
    """Samples from this many of the most likely tokens, and 0 means from all. If it is unset, sampling uses 50."""
    num_beams: PositiveInt = 1
    """The number of beams in beam search. With more than one, rows are answered one at a time, and answers are not
    streamed."""
    repetition_penalty: PositiveFloat = 1
    """A value above 1 makes tokens that have already appeared less likely."""
    length_penalty: float = 1
    """The length penalty of beam search. A larger value favours longer answers."""
    json_schema: SchemaText | None = None
    """A file with a JSON Schema. Generated answers conform to it. A run stores the schema itself, not the file's
    name."""
    infer_dtype: Annotated[Literal["auto", "float16", "bfloat16", "float32"], Word] = "auto"
    """The number format for `eval`, `chat` and `export`. `auto` is the run's precision, or the nearest one that the
    device has. A float16 run is exported in the model's own format."""

    @property
    def samples(self) -> bool:
        if self.temperature == 0:
            return False
        if self.do_sample is None:
            return bool(self.changed("temperature", "top_p", "top_k"))
        return self.do_sample


class ExportSettings(Section):
    """Export. These keys are read by `seetune export`."""

    export_dir: Text | None = None
    """The folder that `export` writes to. The option `--to` sets it."""
    export_size: PositiveFloat = 5
    """The largest size of one weight file, in GB."""
    export_device: Annotated[Literal["cpu", "auto"], Word] = "cpu"
    """With `auto`, the model is merged and verified on a GPU, if there is one."""
    gguf_type: Annotated[Literal["auto", GgufType], Word] = "auto"
    """The type of the weights with `--format gguf`: `f16`, `bf16`, `f32`, `q8_0`, or a K-quant such as `q4_k_m`, which
    needs `llama-quantize`. `auto` is `f16`, or `f32` if `f16` would round away most of what the run has learned."""
    gguf_check_seconds: Annotated[float, Field(ge=0, le=86_400)] = 300
    """How long `llama-server` may take when a GGUF export is compared with the merged model. 0 skips that check."""


class HubSettings(Section):
    """Publishing. These keys push a model to the Hugging Face hub. They are not stored, so no later command pushes."""

    push_to_hub: bool = Field(False, exclude=True)
    """Pushes the result of `train` or `export`, once it is complete."""
    hub_model_id: Text | None = Field(None, exclude=True)
    """The repository, as `owner/name`, or as a name of your own account. If it is unset, it is the folder's name."""
    export_hub_model_id: Text | None = Field(None, exclude=True)
    """Makes `export` push to this repository."""
    hub_private_repo: bool = Field(True, exclude=True)
    """With false, a new repository is public, and an existing public one may be written to."""
    hub_revision: Text = Field("main", exclude=True)
    """The branch to push to. It is created if need be."""
    hub_token: str | None = Field(None, exclude=True, repr=False)
    """The access token for pushing. If it is unset, it is `hf_hub_token`, `HF_TOKEN` or that of `hf auth login`."""
    hub_overwrite: bool = Field(False, exclude=True)
    """Replaces a model or a card in the repository that seetune did not push, or that has changed since."""
    hub_timeout: Annotated[float, Field(gt=0, le=86_400)] = Field(120, exclude=True)
    """The number of seconds that the hub may take to answer. An upload gets ten seconds more for each MB."""
    commit_message: Text = Field("Upload the model with seetune", exclude=True)
    """The title of the push's commit."""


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
    hub: HubSettings
    reference: ReferenceSettings
    stages: dict[str, StageSettings]
    """The settings of every stage, by its name. `stage` gives those of the chosen one."""
    train_sets: tuple[DatasetSpec, ...] = ()
    eval_sets: tuple[DatasetSpec, ...] = ()

    @classmethod
    def from_keys(cls, values: Mapping[str, Any]) -> "RunConfig":
        """Sorts the keys into their sections and checks each value. One `ValidationError` lists all that are wrong."""
        sections = dict(_ALL_SECTIONS.model_validate({name: {} for name in SECTIONS} | _by_section(values)))
        stages = {name: sections.pop(name) for name in STAGES}
        config = cls(**sections, stages=stages)
        if "learning_rate" not in values:  # it stays unset, so that a resume takes the default of the run's time
            optimizer = dict(config.optimizer) | {"learning_rate": config.default_of("learning_rate")}
            sections["optimizer"] = OptimizerSettings.model_construct(config.optimizer.model_fields_set, **optimizer)
            config = cls(**sections, stages=stages)
        if "packing" not in values and config.default_of("packing"):
            config = config.with_changes(packing=True)
        shared = (key for key in values if len(_SECTIONS_OF[key]) > 1)
        return config.with_changes(**{key: getattr(config.sections[SECTION_OF[key]], key) for key in shared})

    @property
    def stage(self) -> StageSettings:
        return self.stages[self.tuning.stage]

    @property
    def sections(self) -> dict[str, Section]:
        return {name: self.stages[name] if name in STAGES else getattr(self, name) for name in SECTIONS}

    def flat(self) -> dict[str, Any]:
        dumps = [section.model_dump(mode="json") for section in self.sections.values()]
        return {key: value for dump in dumps for key, value in dump.items()}

    def changed(self, *keys: str) -> list[str]:
        """Returns those of the keys, of any section, whose value is not the default."""
        sections = self.sections
        return [key for key in keys if getattr(sections[SECTION_OF[key]], key) != self.default_of(key)]

    def default_of(self, key: str) -> Any:
        default = SECTIONS[SECTION_OF[key]].model_fields[key].default
        if key == "packing":
            return self.stage.packs_by_default and not self.data.group_by_media
        if key != "learning_rate":
            return default
        with_lora = self.tuning.uses_lora and self.tuning.train_language != "full"
        return self.stage.learning_rates.get("lora" if with_lora else "full", default)

    def with_model(self, model: ModelSettings) -> "RunConfig":
        return self.model_copy(update={"model": model})

    def with_changes(self, **values: Any) -> "RunConfig":
        """Returns a copy with other values for some keys. The values are not checked."""
        sections = self.sections
        for key, value in values.items():
            for name in _SECTIONS_OF[key]:
                sections[name] = sections[name].model_copy(update={key: value})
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


def _sections_of_each_key() -> dict[str, list[str]]:
    """Stages may share a key that they inherit from the same class."""

    def declaring(section: type[Section], key: str) -> type:
        return next(base for base in section.__mro__ if key in get_annotations(base))

    names: dict[str, list[str]] = {}
    for name, section in SECTIONS.items():
        for key in section.model_fields:
            names.setdefault(key, []).append(name)
            first = SECTIONS[names[key][0]]
            if first is not section and declaring(first, key) is not declaring(section, key):
                raise TypeError(f"{section.__name__} and {first.__name__} both have {key}. Rename one.")
    return names


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in RunConfig.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
} | STAGES
_SECTIONS_OF = _sections_of_each_key()
SECTION_OF = {key: names[0] for key, names in _SECTIONS_OF.items()}
"""Of stages that share a key, this is the first. All of them hold its value."""
HUB_KEYS = frozenset(HubSettings.model_fields)
_ALL_SECTIONS = create_model("Sections", **SECTIONS)  # type: ignore[call-overload]
