"""All that a command can learn without the model's weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from transformers.utils import logging as transformers_logging

from seetune.config.schema import RunConfig
from seetune.core.events import Note, Reporter, Working
from seetune.core.protocols import Family
from seetune.data.corpus import Corpus
from seetune.families import load_family
from seetune.inference.metrics import Metric, custom_metrics
from seetune.model.loading import Blueprint, draw_blueprint
from seetune.reporting.console import ConsoleReporter


@dataclass(frozen=True)
class Prepared:
    family: Family
    blueprint: Blueprint
    corpus: Corpus
    custom_metrics: dict[str, Metric]


def prepare(config: RunConfig, notes: Iterable[Note], report: Reporter) -> Prepared:
    for note in notes:
        report(note)
    custom = custom_metrics(config.output.custom_metric)
    report(Working("reading the model's config and tokenizer", slow=True))
    family = load_family(config, report)
    blueprint = draw_blueprint(config, family, report)
    report(Working("reading the data", slow=True))
    corpus = Corpus(config, family, report, language_trains="language" in blueprint.selection.parts)
    return Prepared(family, blueprint, corpus, custom)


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
