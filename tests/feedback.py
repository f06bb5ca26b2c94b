"""Good and bad answers for the toys, and their KTO loss by the reference trainer."""

import numpy as np
import reference
import torch
from preferences import said


def with_marks(mixed_rows):
    """The answers begin alike, so that learning one makes the others likelier, and the baseline is above 0."""
    rows = []
    for number, row in enumerate(mixed_rows[:3] + mixed_rows[6:]):
        *before, answer = row["messages"]
        last = said("It is " + answer["content"].strip()[: 1 + number % 4] + ".")
        rows.append(row | {"messages": [*before, last], "label": number % 3 != 1})
    return rows


def partners_of(rows, seed=42):
    ring = np.random.default_rng(seed).permutation(len(rows)).tolist()
    return {id(rows[own]): rows[before] for own, before in zip(ring, ring[-1:] + ring, strict=False)}


def textbook(settings, all_rows, frozen=None):
    """The loss of Ethayarajh et al. (2024), with one baseline for all rows of a step. It keeps what it measures."""
    frozen, partners = frozen or reference.load(settings["model_name_or_path"]), partners_of(all_rows)
    beta, ftx = settings.get("pref_beta", 0.1), settings.get("pref_ftx", 0)

    def loss_of(model, processor, rows):
        def scores(row, source):
            joined = row | {"messages": row["messages"][:-1], "answer": source["messages"][-1]}
            own, tokens = reference.answer_log_probs(model, processor, joined, "answer")
            with torch.no_grad():
                before, _ = reference.answer_log_probs(frozen, processor, joined, "answer")
            return own - before, own / tokens

        with torch.no_grad():
            baseline = torch.stack([scores(row, partners[id(row)])[0] for row in rows]).mean().clamp(min=0)
        losses, rewards = [], {"rewards/chosen": [], "rewards/rejected": []}
        for row in rows:
            gain, mean = scores(row, row)
            rewards["rewards/chosen" if row["label"] else "rewards/rejected"].append(beta * gain.item())
            if row["label"]:
                losses.append(
                    settings.get("kto_chosen_weight", 1) * (1 - (beta * (gain - baseline)).sigmoid()) - ftx * mean
                )
            else:
                losses.append(settings.get("kto_rejected_weight", 1) * (1 - (beta * (baseline - gain)).sigmoid()))
        loss_of.measures.append({"kl": baseline.item()} | {name: np.mean(own) for name, own in rewards.items() if own})
        return torch.stack(losses).mean()

    loss_of.measures = []
    return loss_of
