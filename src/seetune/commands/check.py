"""One pass over the data for everything that `check` reports."""

from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from seetune.commands.inputs import read_inputs
from seetune.config.schema import RunConfig
from seetune.core.device import CPU
from seetune.core.errors import ConfigError, DataError, system_failures_explained
from seetune.core.events import Note, Reporter, Working
from seetune.core.findings import Problem
from seetune.core.results import CheckResult
from seetune.data.augmenter import summary
from seetune.data.bad_rows import refusal_of_rows, require_rows
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.data.duplicates import conflict_problems, duplicate_problems
from seetune.data.media_check import decoding_problems
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.model.loading import ModelSpec
from seetune.reporting.console import own_console
from seetune.training.planning import find_best_metric, make_plan, sizes_of
from seetune.training.stages import make_stage
from seetune.training.stages.base import Trial
from seetune.training.start import reference_model


@system_failures_explained()
def check_data(config: RunConfig, notes: Iterable[Note], quick: bool, config_name: str) -> CheckResult:
    with own_console() as console:
        return check_inputs(*read_inputs(config, notes, console), quick, config_name, console)


def check_inputs(
    family: Family,
    model_spec: ModelSpec,
    corpus: Corpus,
    quick: bool,
    config_name: str,
    report: Reporter,
    tries_rewards: bool = True,
) -> CheckResult:
    """Checks what `read_inputs` has returned. The corpus loses the rows whose media are damaged."""
    config, problems = corpus.config, list(corpus.problems())
    found = {} if quick else dict(decoding_problems(corpus, report))
    damaged = {example_id: one.kind for example_id, one in found.items() if one.severity == "error"}
    corpus.discard(damaged)
    report(Working("looking for duplicates"))
    problems += [*found.values(), *duplicate_problems(corpus, report), *conflict_problems(corpus, report)]

    refusal = refusal_of_rows([problem for problem in problems if problem.severity == "error"], corpus)
    gain, rewards = 1.0, []
    try:
        require_rows(corpus)
        if config.stage.needs_reference and (reference := reference_model(config, config.model)):
            make_stage(config.stage, config.optimizer).check_reference(reference, family, corpus, Ranks(CPU), report)
        if config.output.do_train and config.train_sets:
            sizes = sizes_of(corpus, family, model_spec)
            plan = make_plan(config, model_spec, corpus, sizes, ranks=1)
            find_best_metric(config.output, config.stage, corpus, family)
            gain = _gain_of_grouping(config, corpus.train, sizes)
            with ExitStack() as held:
                trial = Trial(corpus, family, plan, report, held, thorough=True)
                rewards = make_stage(config.stage, config.optimizer).try_out(trial) if tries_rewards else []
            problems += [Problem(config_name, 0, "warning", "reward", one.warning) for one in rewards if one.warning]
    except (ConfigError, DataError) as error:
        if refusal is None:  # else it only follows from the bad rows
            refusal = str(error)
            problems.append(Problem(config_name, 0, "error", "config", refusal))
    full_lengths = corpus.full_lengths(without=list(damaged))
    media_tokens = corpus.column("media_tokens")[corpus.kept()]
    return CheckResult(
        refusal=refusal,
        rows_read=sum(account.read for account in corpus.accounts),
        rows_kept=sum(account.kept for account in corpus.accounts),
        problems=sorted(problems, key=lambda problem: (problem.file, problem.row)),
        datasets=list(corpus.accounts),
        lengths=_histogram(full_lengths),
        media_tokens=_histogram(media_tokens[media_tokens > 0]),
        cutoff_that_fits=int(np.max(full_lengths, initial=0)),
        group_by_media_gain=round(gain, 2),
        augment=summary(corpus),
        rewards=rewards,
    )


def _gain_of_grouping(config: RunConfig, ids: np.ndarray, sizes: Sizes) -> float:
    """Returns how many times fewer tokens `group_by_media` would compute."""
    if config.data.group_by_media or config.data.packing:
        return 1.0
    plain = Plan(ids, sizes, config, ranks=1)
    grouped = Plan(ids, sizes, config.with_changes(group_by_media=True), ranks=1)
    return plain.computed_share() / grouped.computed_share()


def _histogram(values: np.ndarray) -> dict[int, int]:
    """Counts the values by the next power of two, from the first bin that is filled to the last."""
    if not len(values):
        return {}
    powers = np.ceil(np.log2(values)).astype(int)
    return {2**power: int(count) for power, count in enumerate(np.bincount(powers)) if power >= powers.min()}
