"""The proof that a generic model may be packed, for a command that only wants its answers."""

from seetune.core.errors import ConfigError
from seetune.core.events import Reporter, without_notes
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.self_check import checked_family, checked_for_video


def for_answers(family: Family, ranks: Ranks, report: Reporter, with_video: bool = False) -> Family:
    """Returns the family with a decoder that the engine can run, or else as it is, for the stock `generate`."""
    report = without_notes(report)  # they speak of losses and gradients
    try:
        if with_video:
            return checked_for_video(family, True, ranks, report)
        return checked_family(family, ranks, report)
    except ConfigError:  # a model that must not be trained can still answer
        return family
