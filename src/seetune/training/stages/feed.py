"""Batches as a stage needs them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from seetune.config.schema import DataSettings, MediaSettings
from seetune.core.events import Reporter
from seetune.data.batching.feature_cache import FeatureCache
from seetune.data.batching.loader import Loader
from seetune.data.batching.step_loader import StepLoader
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.training.stages.base import Stage


@contextmanager
def open_feed(
    stage: Stage,
    corpus: Corpus,
    family: Family,
    media: MediaSettings,
    data: DataSettings,
    ranks: Ranks,
    report: Reporter,
    broken_rows: list[str],
    cache: FeatureCache | None = None,
) -> Iterator[StepLoader]:
    """Opens a step loader with the stage's examples, weights and requests. Its threads end with the block."""
    example_of = partial(stage.example, corpus)
    with_means = stage.needs_mean_log_probs
    loader = Loader(example_of, family, media, data, ranks.device, report, cache=cache, with_mean_log_probs=with_means)
    with closing(loader):
        yield StepLoader(corpus, loader, stage.weight, ranks, data, report, broken_rows)
