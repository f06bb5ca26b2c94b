"""What `check`, `show` and `estimate` read: all that `train` would, except the model's weights."""

from collections.abc import Iterable

from seetune.config.schema import RunConfig
from seetune.core.device import CPU
from seetune.core.events import Note, Reporter, Working
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.loading import read_model, with_video
from seetune.metrics.custom import own_metrics
from seetune.model.loading import ModelSpec


def read_inputs(config: RunConfig, notes: Iterable[Note], report: Reporter) -> tuple[Family, ModelSpec, Corpus]:
    for note in notes:
        report(note)
    own_metrics(config.output.custom_metric, config.output.is_best_largest)  # it refuses one that cannot be loaded
    family, model_spec = read_model(config, Ranks(CPU), report)
    report(Working("reading the data", slow=True))
    corpus = Corpus(config, family, report, language_trains="language" in model_spec.selection.parts)
    return *with_video(family, model_spec, corpus, Ranks(CPU), report), corpus
