"""All that a command can learn without the model's weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from transformers.utils import logging as transformers_logging

from seetune.config.schema import RunConfig
from seetune.core.events import Note, Reporter, Working
from seetune.data.corpus import Corpus
from seetune.families import load_family
from seetune.families.base import Family
from seetune.metrics.custom import with_custom
from seetune.metrics.table import Metric
from seetune.model.loading import ModelSpec, training_spec
from seetune.reporting.console import ConsoleReporter


@dataclass(frozen=True)
class PreparedModel:
    family: Family
    model_spec: ModelSpec
    metrics: tuple[Metric, ...]


@dataclass(frozen=True)
class Prepared(PreparedModel):
    corpus: Corpus


def prepare(config: RunConfig, notes: Iterable[Note], report: Reporter) -> Prepared:
    return prepare_data(config, prepare_model(config, notes, report), report)


def prepare_model(config: RunConfig, notes: Iterable[Note], report: Reporter) -> PreparedModel:
    for note in notes:
        report(note)
    metrics = with_custom(config.output.custom_metric, config.output.is_best_largest)
    report(Working("reading the model's config and tokenizer", slow=True))
    family = load_family(config, report)
    return PreparedModel(family, training_spec(config, family, report), metrics)


def prepare_data(config: RunConfig, model: PreparedModel, report: Reporter) -> Prepared:
    report(Working("reading the data", slow=True))
    corpus = Corpus(config, model.family, report, language_trains="language" in model.model_spec.selection.parts)
    return Prepared(model.family, model.model_spec, model.metrics, corpus)


@contextmanager
def own_console() -> Iterator[ConsoleReporter]:
    """While it is open, transformers' bars and remarks stay off the screen. What matters in them, we say ourselves."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    console = ConsoleReporter()
    try:
        yield console
    finally:
        console.close()
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()
