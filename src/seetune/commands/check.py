"""One pass over the data for everything that `check` reports."""

from collections.abc import Iterable

import numpy as np

from seetune.commands.histogram import histogram
from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError, DataError, system_failures_explained
from seetune.core.events import Note, Working
from seetune.core.findings import Problem
from seetune.core.results import CheckResult
from seetune.data.bad_rows import refusal_of_rows, require_rows
from seetune.data.duplicates import duplicate_problems
from seetune.data.media_check import decoding_problems
from seetune.training.planning import gain_of_grouping, plot_course, sizes_of
from seetune.training.preparation import own_console, prepare


@system_failures_explained()
def check_data(config: RunConfig, notes: Iterable[Note], quick: bool, config_name: str) -> CheckResult:
    with own_console() as console:
        prepared = prepare(config, notes, console)
        corpus = prepared.corpus
        problems = list(corpus.problems())
        found = {} if quick else dict(decoding_problems(corpus, config.media, config.data, console))
        corpus.discard({example_id: one.kind for example_id, one in found.items() if one.severity == "error"})
        console(Working("looking for duplicates"))
        problems += [*found.values(), *duplicate_problems(corpus, console)]

    refusal = refusal_of_rows([problem for problem in problems if problem.severity == "error"], corpus, config)
    gain = 1.0
    try:
        require_rows(corpus, config)
        if config.output.do_train and config.train_sets:
            sizes = sizes_of(prepared)
            plot_course(config, prepared, sizes, ranks=1)
            gain = gain_of_grouping(config, prepared, sizes)
    except (ConfigError, DataError) as error:
        if refusal is None:  # else it only follows from the bad rows
            refusal = str(error)
            problems.append(Problem(config_name, 0, "error", "config", refusal))
    full_lengths = corpus.full_lengths()
    media_tokens = corpus.column("media_tokens")[corpus.kept()]
    return CheckResult(
        refusal=refusal,
        rows_read=sum(account.read for account in corpus.accounts),
        rows_kept=sum(account.kept for account in corpus.accounts),
        problems=sorted(problems, key=lambda problem: (problem.file, problem.row)),
        datasets=list(corpus.accounts),
        lengths=histogram(full_lengths),
        media_tokens=histogram(media_tokens[media_tokens > 0]),
        cutoff_that_fits=int(np.max(full_lengths, initial=0)),
        group_by_media_gain=round(gain, 2),
    )
