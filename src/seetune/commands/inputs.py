"""What `check`, `show` and `estimate` read: all that `train` would, except the model's weights."""

from collections.abc import Iterable

from seetune.config.schema import RunConfig
from seetune.core.events import Note, Reporter, Working
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.metrics.custom import with_custom
from seetune.model.loading import ModelSpec, read_model


def read_inputs(config: RunConfig, notes: Iterable[Note], report: Reporter) -> tuple[Family, ModelSpec, Corpus]:
    for note in notes:
        report(note)
    with_custom(config.output.custom_metric, config.output.is_best_largest)  # it refuses one that cannot be loaded
    family, model_spec = read_model(config, report)
    report(Working("reading the data", slow=True))
    corpus = Corpus(config, family, report, language_trains="language" in model_spec.selection.parts)
    return family, model_spec, corpus
