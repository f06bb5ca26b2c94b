"""The settings of `stage: kto`."""

from typing import ClassVar

from pydantic import NonNegativeFloat

from seetune.config.stages.base import PreferenceKeys, StageSettings
from seetune.core.findings import counted

MOST_LEAD = 4 / 3
"""The good answers together should outweigh the bad ones by at most this factor, as TRL advises."""


class KtoSettings(StageSettings, PreferenceKeys):
    """Good and bad answers. With `stage: kto`, the model learns from single answers that are marked as one of these."""

    name = "kto"
    row_kind = "tagged"
    measure_labels: ClassVar[dict[str, str]] = {
        "rewards/chosen": "Reward of the good answers",
        "rewards/rejected": "Reward of the bad answers",
        "rewards/margins": "Reward margin",
        "kl": "Baseline (KL estimate)",
    }
    brief_labels: ClassVar[dict[str, str]] = {name: name for name in measure_labels}

    kto_chosen_weight: NonNegativeFloat = 1
    """The weight of the loss of a good answer. Raise it if there are fewer good answers than bad ones."""
    kto_rejected_weight: NonNegativeFloat = 1
    """The weight of the loss of a bad answer. Raise it if there are fewer bad answers than good ones."""

    @property
    def method(self) -> str:
        return "KTO, on answers that are marked as good or bad"

    @property
    def needs_reference(self) -> bool:
        return True

    @classmethod
    def evaluation_keys(cls) -> tuple[str, ...]:
        return ()  # `seetune eval` reports the plain likelihood of the good answers

    def imbalance(self, good: int, bad: int) -> str:
        found = f"the training rows have {counted(good, 'good answer')} and {counted(bad, 'bad one')}"
        if not (good and bad):
            return f"{found}, but KTO needs both; check their marks" + ", or set stage: sft" * bool(good)
        chosen, rejected = self.kto_chosen_weight, self.kto_rejected_weight
        if good == bad or 0.99 * rejected * bad <= chosen * good <= 1.01 * MOST_LEAD * rejected * bad:
            return ""
        key, even = ("chosen", rejected * bad / good) if good < bad else ("rejected", chosen * good / bad / MOST_LEAD)
        fix = f"set kto_{key}_weight between {even:.3g} and {even * MOST_LEAD:.3g}" if even else "raise the weight of 0"
        return f"{found}; together the good ones should weigh 1 to 1.33 times as much as the bad ones, so {fix}"

    def refused_keys(self) -> dict[str, str]:
        refused = {
            key: f"{key} does not go with stage: kto, in which a step is a number of marked answers. Remove it."
            for key in ("packing", "train_on_prompt")
        }
        refused["augment"] = (
            "augment does not go with stage: kto, whose reference model scores each row once, on its unchanged "
            "pictures. Remove it."
        )
        if not (self.kto_chosen_weight or self.kto_rejected_weight):
            refused["kto_chosen_weight"] = "kto_chosen_weight and kto_rejected_weight are both 0. Raise one of them."
        return refused

    def idle_keys(self) -> dict[str, str]:
        return {"loss_average": "every row weighs the same"}
