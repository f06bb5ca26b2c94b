"""Pre-training: the supervised loss on every token of plain texts."""

import math
from collections.abc import Mapping
from typing import Literal

from seetune.config.schema import TuningSettings
from seetune.config.stages.base import StageSettings
from seetune.training.stages.sft import Supervised

LARGEST_EXPONENT = 700
"""The power of a larger loss is beyond a float."""


class Pretraining(Supervised):
    """The supervised stage on rows whose tokens are all learned. `data/texts.py` makes these."""

    derived_names = ("perplexity",)
    row_name = "piece"

    def __init__(self, settings: StageSettings, loss_average: Literal["token", "sample"]) -> None:
        super().__init__(settings, "token")  # else a text's weight would depend on where it is split

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], LARGEST_EXPONENT))} if "loss" in means else {}

    def differences(self, tuning: TuningSettings) -> list[str]:
        return [*super().differences(tuning), "a long text is split, and no token is dropped"]
