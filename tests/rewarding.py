"""Prompts and rewards for the toys, and GRPO by the reference trainer: one completion at a time, from the papers."""

import json
import shutil
import statistics
from collections import defaultdict
from itertools import chain
from pathlib import Path

import arbitrary_rewards
import pytest
import reference
import torch
from harness import PARTS, assert_same_result, log_of, parameters, processor_of, start_and_result
from sampling_runs import GRPO, completions_of

import seetune

GROUP, LONGEST, STEP_PROMPTS = 4, 7, 4
MEDIA_TOKENS = (
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
)


REWARDS = {arbitrary_rewards.scattered: 1, arbitrary_rewards.short: 0.5}
SETTINGS = GRPO | {
    "reward_funcs": [f"{arbitrary_rewards.__file__}:{function.__name__}" for function in REWARDS],
    "reward_weights": list(REWARDS.values()),
    "num_generations": GROUP,
    "max_completion_length": LONGEST,
    "per_device_train_batch_size": STEP_PROMPTS,
}


def prompts(mixed_rows):
    """Four steps, which two ranks halve. A `flat` row's completions all get the same reward.

    First one rank has no signal and the other only text, then the rank with text has none, then neither has, and at
    last one rank has no row.
    """
    order = [(0, True), (2, True), (1, False), (3, False), (8, False), (9, True), (4, True), (5, True)]
    order += [(10, True), (6, True), (7, True), (0, True), (2, False)]
    return [mixed_rows[number] | {"flat": flat} for number, flat in order]


def talkative(base, folder):
    """A copy of a toy whose answers end at any of many tokens. It also ships sampling settings, as Qwen2-VL has."""
    shutil.copytree(base, folder)
    shipped = {"eos_token_id": list(range(60, 110)), "do_sample": True, "top_k": 1, "repetition_penalty": 1.5}
    Path(folder, "generation_config.json").write_text(json.dumps(shipped))
    return str(folder)


def token_log_probs(model, processor, row, ids, temperature):
    """Of a completion in place of the row's last answer."""
    inputs, labels = reference.encode(processor, row)
    start, whole = int((labels[0] == -100).nonzero()[-1]) + 1, inputs["input_ids"].shape
    tails = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    for name, value in inputs.items():
        if value.shape == whole:
            inputs[name] = torch.cat([value[:, :start], tails.get(name, value.new_zeros(1, len(ids)))], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1] / temperature
    vocabulary = processor.tokenizer.get_vocab()
    banned = torch.tensor([vocabulary[token] for token in MEDIA_TOKENS if token in vocabulary])
    return logits.index_fill(1, banned, -torch.inf).log_softmax(-1)[range(len(ids)), ids]


def _advantages(groups, settings):
    kind, scale = settings.get("loss_type"), settings.get("scale_rewards", "group")
    for rewards in groups:
        spread = {"group": statistics.stdev(rewards), "batch": statistics.stdev(chain(*groups))}.get(scale)
        for own in rewards:
            if kind == "rloo":
                yield own - (sum(rewards) - own) / (len(rewards) - 1) if len(set(rewards)) > 1 else 0
            else:
                yield (own - statistics.mean(rewards)) / (1 if spread is None else spread + 1e-4)


def _completion_loss(now, old, frozen, advantage, settings):
    kind = settings.get("loss_type", "dapo")
    below, above = (3e-4, 4e-4) if kind == "gspo" else (0.2, settings.get("epsilon_high", 0.2))
    ratio = {"gspo": (now - old).mean(), "rloo": (now - old).sum()}.get(kind, now - old).exp().expand(len(now))
    terms = -torch.minimum(ratio * advantage, ratio.clamp(1 - below, 1 + above) * advantage)
    if kind == "cispo":
        terms = -ratio.detach().clamp(max=5) * advantage * now
    if kind != "rloo":
        terms = terms + settings.get("beta", 0) * (now - old).exp() * ((frozen - now).exp() - (frozen - now) - 1)
    return terms.mean() if kind in ("grpo", "gspo", "rloo") else terms.sum()


def _train_step(model, frozen, processor, drawn, settings):
    """`drawn` has each completion's row and line in completions.jsonl. Returns the step's mean reward and loss."""
    kind, temperature = settings.get("loss_type", "dapo"), settings.get("temperature", 1)
    beta, masks = settings.get("beta", 0), settings.get("mask_truncated_completions")

    def under(some_model):
        return [token_log_probs(some_model, processor, row, line["token_ids"], temperature) for row, line in drawn]

    def reward(row, line):
        values = {function: function([""], [line["token_ids"]], [row["flat"]])[0] for function in REWARDS}
        return sum(REWARDS[function] * value for function, value in values.items() if value is not None)

    with torch.no_grad():
        olds = under(model)
        frozens = under(frozen) if beta else olds
    totals = rewards = [reward(*one) for one in drawn]
    if kind == "rloo":
        totals = [one - beta * float((old - ref).sum()) for one, old, ref in zip(rewards, olds, frozens, strict=True)]
    advantages = list(_advantages([totals[n : n + GROUP] for n in range(0, len(drawn), GROUP)], settings))
    learned = [not (masks and line["finish_reason"] == "length") for _, line in drawn]
    tokens = sum(len(old) for old, own in zip(olds, learned, strict=True) if own)
    divisor = {"dapo": tokens, "cispo": tokens, "dr_grpo": len(drawn) * LONGEST}.get(kind, len(drawn))

    def loss_of(*_):
        each = zip(under(model), olds, frozens, advantages, learned, strict=True)
        return sum(own * _completion_loss(*parts, settings) for *parts, own in each) / max(divisor, 1)

    rates = {part: settings.get(f"{part}_learning_rate", settings["learning_rate"]) for part in PARTS}
    history = reference.train(model, processor, [None] * settings.get("num_iterations", 1), rates, loss_of)
    return statistics.mean(rewards), statistics.mean(loss for loss, _ in history)


def assert_matches_plain_grpo(settings, rows, run=seetune.train, tolerance=1e-5, frozen=None):
    """Trains with `run`, and demands that the reference trainer makes the same of the completions that were drawn."""
    base, output = settings["model_name_or_path"], settings["output_dir"]
    model, got = start_and_result(settings, run)
    start, processor, frozen = parameters(model), processor_of(base), frozen or reference.load(base)
    steps = defaultdict(list)
    for line in completions_of(output):
        steps[line["step"]].append((rows[line["row"] - 1], line))
    assert sum(map(len, steps.values())) == GROUP * len(rows)
    history = [_train_step(model, frozen, processor, drawn, settings) for drawn in steps.values()]
    assert_same_result(start, got, model, tolerance)
    logged = [(line["reward"], line["loss"]) for line in log_of(output) if "loss" in line]
    assert sum(logged, ()) == pytest.approx(sum(history, ()), rel=10 * tolerance, abs=tolerance)
    assert max(line.get("sampling/sampling_logp_difference/max", 0) for line in log_of(output)) < 10 * tolerance
