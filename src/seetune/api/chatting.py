"""The model of a `Chat`."""

import torch

from seetune.api.running import family_of, hold, precision_of
from seetune.core.device import open_device
from seetune.core.events import Reporter
from seetune.dialects.runs import OpenedRun
from seetune.engines.ranks import ProcessRanks
from seetune.inference.dialogue import Dialogue
from seetune.inference.generation import Generator


def open_dialogue(run: OpenedRun, report: Reporter) -> Dialogue:
    config = run.tuned
    ranks = ProcessRanks(open_device(config.hardware.use_cpu, tf32=config.hardware.tf32))
    for note in run.notes:
        report(note)
    family = family_of(config, report)
    holder = hold(config, family, precision_of(run, family, ranks.device, report), ranks, report)
    torch.manual_seed(config.schedule.seed)
    return Dialogue(Generator(holder, family, config.generation, ranks.device), config, report)
