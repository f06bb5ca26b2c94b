"""The weights that a command loads: pinned to their commits, and compared with those that were trained on."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from seetune.config.model_record import ModelRecord
from seetune.config.runs import OpenedRun
from seetune.config.schema import ModelSettings
from seetune.core.errors import ConfigError
from seetune.core.events import Reporter, Working
from seetune.core.processes import leads_node
from seetune.core.source import Difference, ModelSource
from seetune.distributed.ranks import Ranks
from seetune.model.adapters import adapter_folder
from seetune.model.source import base_folder, check_adapters, check_source, identify, pinned, pinned_for_its_adapters


def folders_of(settings: ModelSettings) -> list[Path]:
    adapters = [adapter_folder(name, settings) for name in settings.adapter_name_or_path]
    return [base_folder(settings), *adapters]


def identified(settings: ModelSettings, ranks: Ranks, report: Reporter, revision: str = "main") -> ModelSource:
    """Returns the model's source, which must be the same on every node. One rank of each node reads its files."""
    report(Working("checking the model's weights", slow=True))
    found = ranks.together(lambda: identify(settings, revision) if leads_node() else None)
    first = found[0]
    assert first is not None
    for rank, source in enumerate(found):
        if source and (difference := next(first.differences(source), None)):
            raise ConfigError(
                f"rank {rank} has another model than rank 0. Use the same files on every node.", difference.key
            )
    return first


def pinned_run(run: OpenedRun, ranks: Ranks) -> OpenedRun:
    """Puts commits in place of hub branches: those of training, unless the user has named a revision."""
    pin = pinned if "model_name_or_path" in run.named_on_purpose else pinned_for_its_adapters
    tuned = ranks.leader_only(partial(pin, run.config.model))
    base = run.base
    if base and base.model_name_or_path == tuned.model_name_or_path:
        base = base.model_copy(update={"model_revision": tuned.model_revision})
    elif base:
        base = ranks.leader_only(partial(pin, base))
    return replace(run, config=run.config.with_model(tuned), base=base)


def _is_meant(run: OpenedRun, difference: Difference) -> bool:
    """Tells whether the user has asked for this difference from the model of training."""
    if difference.renamed and difference.key == "adapter_name_or_path":
        return not run.from_folder  # beside a folder, another adapter may be meant to lie under it or on it
    return difference.key in run.named_on_purpose or (difference.renamed and not run.from_folder)


def checked_source(run: OpenedRun, ranks: Ranks, report: Reporter) -> ModelSource:
    """Returns the source of a pinned run's tuned model. Adapters must lie on what they were trained on."""
    settings = run.config.model
    source = identified(settings, ranks, report)
    fix = (
        "To take a changed one as it is, give {key}=FOLDER beside the run's folder. For other adapters, name the base "
        "and all adapters in their order, in place of that folder."
    )
    ranks.leader_only(lambda: check_adapters(settings, source, partial(_is_meant, run), fix, report))
    return source


def check_base(run: OpenedRun, ranks: Ranks, report: Reporter) -> None:
    """Refuses to compare a fully trained model with another base than its own."""
    if run.base and run.record and run.record.source and not run.config.model.adapter_name_or_path:
        fix = "{key}=FOLDER on the command line takes any model, changed or not."
        now = identified(run.base, ranks, report)
        check_source(str(run.folder), run.record.source.with_first(0), now, partial(_is_meant, run), fix, report)


@dataclass(frozen=True)
class TrainingSources:
    """The models that a training run starts from."""

    start: ModelSource
    reference: ModelSource | None
    """None if there is no reference model, or if it is the model that trains, as it starts."""

    def changes_since(self, record: ModelRecord, reference_name: str) -> list[str]:
        """Returns a line for each difference from the models in the record."""
        models = ("the model", record.source, self.start), (reference_name, record.reference, self.reference)
        changes = [
            f"  {name}: {difference.text}"
            for name, then, now in models
            if then and now
            for difference in then.differences(now)
        ]
        if record.source and (record.reference is None) != (self.reference is None):
            changes.append(f"  {reference_name}: only one of the two runs has one of its own")
        return changes
