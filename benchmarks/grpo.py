"""Whole steps of GRPO beside TRL's `GRPOTrainer`: sampling, rewards, training and the update.

seetune runs as it does for a user, and samples freely. TRL takes its turn afterwards, and is handed the same tokens.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import torch
import toys
import workloads
from contenders import Contender
from transformers import AutoModelForImageTextToText
from turns import gradient_error, started

from seetune.model.products import prefers_onednn

PROMPTS, GROUP, STEPS = 3, 8, 5
"""Step 1 is counted, and warms up. The others are timed."""
SIZE, DEPTH = "3B/8", 0.25
TOLERANCE = 1e-3
"""Of the relative error between the gradients. Other tokens, positions, rewards or divisors give far more."""


@dataclass(frozen=True)
class Workload:
    title: str
    side: int
    """Of each prompt's picture."""
    longest: int
    stop_every: int
    """One in so many tokens of the vocabulary ends a completion, so that their lengths vary."""


WORKLOADS = {
    "grpo-short": Workload("GRPO with short answers", side=448, longest=28, stop_every=28),
    "grpo-long": Workload("GRPO with long answers", side=224, longest=160, stop_every=80),
}


def write_model(folder, workload):
    """seetune's softmax leaves out the tokens that mark media, and TRL's has them. Random weights make them as likely
    as any other, which would part the gradients by 1e-3. With their rows at zero, they only add to the softmax's sum.
    """
    config, processor = workloads.qwen_parts(SIZE, DEPTH)
    torch.manual_seed(0)
    model, vocabulary = AutoModelForImageTextToText.from_config(config), config.text_config.vocab_size
    model.get_output_embeddings().weight.data[list(toys.qwen_ids(processor.tokenizer).values())] = 0
    stops = range(vocabulary - vocabulary // workload.stop_every, vocabulary)
    model.generation_config.eos_token_id = [processor.tokenizer.eos_token_id, *stops]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_prompts(folder, workload):
    """Returns two files in TRL's layout. In the first, one of each step's groups has equal rewards."""
    step = tuple(workloads.Row(words, (workload.side,) * 2) for words in (12, 20, 16))
    workloads.write_rows(folder, workloads.Workload("", step, answer=1, steps_per_epoch=STEPS))
    rows = map(json.loads, (folder / "parts.jsonl").read_text().splitlines())
    rows = [{"prompt": row["prompt"], "images": row["images"], "varies": True} for row in rows]
    some = [row | {"varies": number % PROMPTS != 1} for number, row in enumerate(rows)]
    return toys.write_rows(folder / "some.jsonl", some), toys.write_rows(folder / "all.jsonl", rows)


def contenders(folder, workload):
    """The first is the one whose completions TRL is handed."""
    model, (some, every) = str(folder / "model"), map(str, write_prompts(folder, workload))
    shared = {"dataset": some, "num_generations": GROUP, "max_completion_length": workload.longest, "max_steps": STEPS}
    shared |= {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_grad_norm": 1e6, "logging_steps": 1}
    shared |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False}

    ours = shared | {"model_name_or_path": model, "stage": "grpo", "disable_shuffling": True, "stall_timeout": 3600}
    ours |= {"per_device_train_batch_size": PROMPTS, "gradient_accumulation_steps": 1}
    ours |= {"reward_funcs": f"{Path(__file__).with_name('token_reward.py')}:token_reward"}
    yield Contender("seetune", "ours", "", ours)
    yield Contender("seetune", "signal", "every group has signal", ours | {"dataset": every})
    if prefers_onednn():  # what is left of the lead on other processors
        yield Contender("seetune", "mkl", "without oneDNN", ours | {"without_onednn": True})
        label = "without oneDNN, every group has signal"
        yield Contender("seetune", "signal", label, ours | {"without_onednn": True, "dataset": every})

    # It samples for all prompts at once, and trains on its default of eight completions at a time.
    theirs = shared | {"model": model, "loaded_as": "float32", "lora": True, "shuffle_dataset": False}
    theirs |= {"per_device_train_batch_size": GROUP, "gradient_accumulation_steps": PROMPTS}
    theirs |= {"completions": str(folder / "0/run/completions.jsonl")}
    yield Contender("trl", "shipped", "as shipped", theirs)
    yield Contender("trl", "best", "no recompute", theirs | {"gradient_checkpointing": False})


def measure(workload, folder):
    write_model(folder / "model", workload)
    trainers, errors = [], []
    with ExitStack() as running:
        for number, contender in enumerate(contenders(folder, workload)):
            trainers.append(running.enter_context(started(contender, folder / str(number))))
            errors.append(None)
            if contender.tool == "trl":
                errors[-1] = gradient_error(trainers[0].gradients(), trainers[-1].gradients())
                print(f"{contender.name}: gradients differ by {errors[-1]:.1e}", flush=True)
                assert errors[-1] < TOLERANCE, "that is not the same work"
        for _ in range(1, STEPS):
            for trainer in trainers:
                trainer.turn()
    return {"title": workload.title, "trainers": list(map(summary, trainers, errors))}


def summary(trainer, error):
    contender = trainer.contender
    drawn = Path(contender.settings.get("completions", trainer.folder / "run/completions.jsonl"))
    lengths = [len(one["token_ids"]) for one in map(json.loads, drawn.read_bytes().splitlines()) if one["step"] > 1]
    return {
        "name": contender.name,
        "flags": contender.flags,
        "gradient_error": error,
        "step_seconds": trainer.seconds[2:],  # after the start and step 1
        "flops": json.loads((trainer.folder / "counts.json").read_text())["flops"],
        "mean_length": mean(lengths),
    }


def with_range(middle, values, unit):
    return f"{middle:.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def lead(ours, peer):
    own, theirs = ours["step_seconds"], peer["step_seconds"]
    return with_range(sum(theirs) / sum(own), [b / a for a, b in zip(own, theirs, strict=True)], "x")


def render(result):
    *ours, shipped, best = result["trainers"]
    lines = [
        f"### {result['title']}",
        "",
        f"{PROMPTS} prompts x {GROUP} completions a step, on {result['device']}.",
        "",
    ]
    lines += ["| Trainer | Step | Lead, as shipped | Lead, no recompute | GFLOP | Answer tokens | Gradient error |"]
    lines += ["|---|--:|--:|--:|--:|--:|--:|"]
    for one in result["trainers"]:
        cells = (
            one["name"],
            with_range(mean(one["step_seconds"]), one["step_seconds"], " s"),
            *(lead(one, peer) if one in ours else "" for peer in (shipped, best)),
            f"{one['flops'] / 1e9:,.0f}",
            f"{one['mean_length']:.1f}",
            "" if one["gradient_error"] is None else f"{one['gradient_error']:.0e}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
