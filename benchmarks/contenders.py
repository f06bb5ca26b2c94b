"""Each tool's settings for a workload: as it is shipped, and with its best flags."""

import sys
from dataclasses import dataclass
from typing import Any

from peers import python_with

from seetune.model.products import prefers_onednn

PEERS = {
    "llamafactory": ("LLaMA-Factory", "llamafactory==0.9.5"),
    "swift": ("ms-swift", "ms-swift==4.6.0", "qwen_vl_utils", "av", "num2words"),
    "trl": ("TRL", "trl==1.20.0", "peft", "pillow", "av", "num2words"),
}
LLAMAFACTORY_TEMPLATES = {"qwen": "qwen2_vl", "gemma": "gemma3"}
SWIFT_TYPES = {"qwen": "qwen2_5_vl", "gemma": "gemma3_vision"}
"""Neither tool has a template for SmolVLM's images."""


@dataclass(frozen=True)
class Contender:
    tool: str
    flags: str
    """`shipped` and `best` count for the leads, and others are only shown."""
    label: str
    settings: dict[str, Any]

    @property
    def name(self):
        tool = PEERS[self.tool][0] if self.tool in PEERS else {"plain": "transformers + PEFT"}.get(self.tool, self.tool)
        return f"{tool}, {self.label}" if self.label else tool

    @property
    def python(self):
        return python_with(*PEERS[self.tool][1:]) if self.tool in PEERS else sys.executable


def contenders(workload, folder, model, rows, tokens, dtype, fit):
    """`rows` and `tokens` are those of one step. `dtype` is the name of the type to compute in, float32 on a CPU."""
    # Every tool trains float32 weights, so the ones that train all of them load them so.
    loaded_as = dtype if workload.lora else "float32"
    shared = {
        "num_train_epochs": workload.epochs,
        "learning_rate": 1e-5,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1e6,  # the norm is computed, but gradients are compared unclipped
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 1,
        "use_cpu": dtype == "float32",
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
    }

    def in_batches(size):
        return {"per_device_train_batch_size": size, "gradient_accumulation_steps": rows // size}

    one_by_one, at_once = in_batches(1), in_batches(fit.rows_recomputed or rows)
    # Padding costs little where the lengths are alike.
    alike = max(r.question for r in workload.step) < 20
    best_rows = (fit.rows_at_once or rows) if alike else 1
    best = in_batches(best_rows)
    best_label = {1: "", rows: "one batch, "}.get(best_rows, f"batches of {best_rows}, ") + "no recompute"

    keys = shared | one_by_one | {"model_name_or_path": str(model), "dataset": "rows", "dataset_dir": str(folder)}
    keys |= {
        "do_train": True,
        "disable_shuffling": True,
        "cutoff_len": 8192,
        "stage": "dpo" if workload.pairs else "sft",
    }
    if not workload.lora:
        keys |= {"finetuning_type": "full", "freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    yield Contender("seetune", "ours", "", keys | {"stall_timeout": 3600})
    # What is left of the lead on other processors. One more trainer of all weights would not fit into 24 GB.
    if dtype == "float32" and workload.lora and prefers_onednn():
        yield Contender("seetune", "mkl", "without oneDNN", keys | {"stall_timeout": 3600, "without_onednn": True})
    if workload.has_video:
        yield Contender("seetune", "lean", "smallest memory_budget", keys | {"stall_timeout": 3600})

    if workload.model in LLAMAFACTORY_TEMPLATES:
        keys = keys | {"template": LLAMAFACTORY_TEMPLATES[workload.model], "overwrite_cache": True}
        lean = {"disable_gradient_checkpointing": True}
        yield Contender("llamafactory", "shipped", "as shipped", keys)
        yield Contender("llamafactory", "best", best_label, keys | best | lean)
        if workload.has_video and (fit.rows_at_once or rows) * 2 >= rows:  # its rows average half of the longest
            packed = {"neat_packing": True, "cutoff_len": tokens // 8 * 8 + 8, "preprocessing_batch_size": rows}
            yield Contender(
                "llamafactory",
                "best",
                "packing, no recompute",
                keys | lean | packed | {"gradient_accumulation_steps": 1},
            )
        if any(row.same_image for row in workload.step):
            merged = {
                "dataset": "merged",
                "gradient_accumulation_steps": sum(not r.same_image for r in workload.step)
                * rows
                // len(workload.step),
            }
            yield Contender(
                "llamafactory", "other loss", "questions merged into one conversation", keys | lean | merged
            )

    if workload.model in SWIFT_TYPES and not workload.pairs:
        model_type = SWIFT_TYPES[workload.model]
        swift = shared | one_by_one | {"model": str(model), "model_type": model_type, "template": model_type}
        swift |= {"dataset": [str(folder / "rows.jsonl")], "dataset_shuffle": False, "train_dataloader_shuffle": False}
        swift |= {"use_hf": True, "check_model": False, "torch_dtype": loaded_as}
        swift |= {"lora_alpha": 16, "lora_dropout": 0, "max_length": 8192, "report_to": ["none"]}
        if not workload.lora:
            swift |= {"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False}
        yield Contender("swift", "shipped", "as shipped", swift)
        lean = {"gradient_checkpointing": False, "vit_gradient_checkpointing": False}
        if workload.model == "gemma":
            lean["attn_impl"] = "sdpa"  # it ships with eager attention for this model
        yield Contender("swift", "best", best_label, swift | best | lean)

    stock = shared | {"model": str(model), "dataset": str(folder / "parts.jsonl"), "lora": workload.lora}
    stock |= {"train_sampling_strategy": "sequential", "loaded_as": loaded_as}
    if not workload.has_video:  # its collators take no video
        yield Contender("trl", "shipped", "as shipped", stock | at_once | {"max_length": None})
        yield Contender("trl", "best", best_label, stock | best | {"max_length": None, "gradient_checkpointing": False})
    if workload.model != "smolvlm" and not workload.pairs:
        yield Contender("plain", "shipped", "padded, recompute", stock | at_once | {"gradient_checkpointing": True})
        yield Contender("plain", "best", best_label, stock | best | {"packed_tower": workload.model == "qwen"})
    if workload.model == "qwen" and not workload.pairs and dtype == "bfloat16":  # it needs a GPU with flash attention
        # Without padding, the rows of unlike lengths average half of the longest.
        size = min((fit.rows_at_once or rows) * (1 if alike else 2), rows)
        tuned = {"packed_tower": True, "tuned_stack": True, "dataloader_num_workers": 4}
        yield Contender("plain", "best", "packed, Liger", stock | in_batches(size) | tuned)
