"""Whether a run may go on with the data that was found."""

from seetune.core.errors import DataError
from seetune.core.events import DataCounted, Note, Reporter
from seetune.core.findings import Problem, counted, describe
from seetune.data.corpus import TEXT_ONLY, Corpus
from seetune.data.formats.options import UNCLEAR_COUNT
from seetune.data.media.finder import OUTSIDE
from seetune.data.sources.limits import UNREADABLE

WARNING_EXAMPLES = 3


def admit(corpus: Corpus, report: Reporter) -> None:
    """Shows the accounts and warnings, and applies `on_bad_row`."""
    config, problems = corpus.config, list(corpus.problems())
    errors = [problem for problem in problems if problem.severity == "error"]
    warnings = [problem for problem in problems if problem.severity == "warning"]
    if refusal := refusal_of_rows(errors, corpus):
        raise DataError(f"{describe(errors)}\n{refusal} `seetune check --json` lists them all.")
    if errors:
        report(Note(f"Skipping {counted(len(errors), 'bad row')}.\n{describe(errors)}", warning=True))
    report(DataCounted(corpus.accounts))
    if of_rows := [problem for problem in warnings if problem.row]:
        report(Note(describe(of_rows, WARNING_EXAMPLES), warning=True))
    for problem in warnings:
        if not problem.row:
            report(Note(problem.message, warning=True))
    longest = corpus.full_lengths(with_evaluation=False).max(initial=0)
    if config.rows.cutoff_len and longest > config.rows.cutoff_len:
        report(Note(f"cutoff_len: {longest} would keep every row whole."))
    for account in corpus.accounts:
        if unused := account.dropped.get("max_samples"):
            report(Note(f"max_samples leaves out {counted(unused, 'row')} of {account.dataset}.", warning=True))
    require_rows(corpus)


def refusal_of_rows(errors: list[Problem], corpus: Corpus) -> str | None:
    """Returns why the bad rows stop the run, or None if they may be skipped."""
    if not errors:
        return None
    data = corpus.config.data
    kinds = {problem.kind for problem in errors}
    found = f"{counted(len(errors), 'row')} cannot be used."
    if UNREADABLE in kinds:
        return f"{found} A file is not read to its end, so its later rows cannot be skipped."
    if OUTSIDE in kinds:
        return f"{found} Media outside the page's folders cannot be skipped, since the command line would use them."
    if UNCLEAR_COUNT in kinds:
        return f"{found} The other rows' answers may be off by one, so these cannot be skipped."
    if data.on_bad_row == "stop":
        return f"{found} Fix them, or set on_bad_row: skip."
    if "overlong" in kinds:
        return f"{found} on_overlong is stop."
    share = len(errors) / (len(errors) + corpus.sound_rows)
    if share > data.max_bad_share:
        return f"{found} That is {share:.0%} of the rows, and max_bad_share is {data.max_bad_share:g}. Fix them."
    return None


def require_rows(corpus: Corpus) -> None:
    config = corpus.config
    reasons = sorted({reason for account in corpus.accounts for reason in account.dropped})
    why = f"Rows were dropped for: {', '.join(reasons)}." if reasons else "The files hold no rows."
    if config.output.do_train and config.train_sets and not len(corpus.train):
        if TEXT_ONLY in reasons:
            why += " Rows without media teach nothing while the language model is frozen."
        raise DataError(f"No row of {', '.join(config.data.dataset)} is left to train on. {why}")
    if config.eval_sets and not corpus.evaluation:
        raise DataError(f"No row of {', '.join(config.data.eval_dataset)} is left to evaluate on. {why}")
    if config.data.val_size and len(corpus.train) and not corpus.evaluation:
        raise DataError(f"None of the rows that val_size holds out is left to evaluate on. {why} Raise val_size.")
