"""The model of a `Chat`."""

from seetune.config.runs import OpenedRun
from seetune.core.device import open_device
from seetune.core.errors import system_failures_explained
from seetune.core.events import Reporter
from seetune.distributed.ranks import Ranks
from seetune.inference.dialogue import Dialogue
from seetune.inference.loading import load_runner, precision_of, read_family
from seetune.inference.traits import with_trained_thinking
from seetune.model.pinning import checked_source, pinned_run


@system_failures_explained()
def open_dialogue(run: OpenedRun, report: Reporter) -> Dialogue:
    """Loads the run's model onto one device."""
    ranks = Ranks(open_device(run.config.hardware.use_cpu, tf32=run.config.hardware.tf32))
    for note in run.notes:
        report(note)
    run = pinned_run(run, ranks)
    config = with_trained_thinking(run)
    family = read_family(config.model, config, report)
    if config.model.adapter_name_or_path or run.record:
        checked_source(run, ranks, report)
    runner = load_runner(config.model, family, config, precision_of(run, family, ranks.device, report), ranks, report)
    return Dialogue(runner, config)
