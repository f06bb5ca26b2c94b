"""One rank's part of `eval`: the tuned model and the base model on the same rows."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from seetune.commands.evaluate.preparing import NO_ANSWERS, claimed, prepare, with_rewards
from seetune.commands.evaluate.rows import chosen_rows, pictures_seen_in_training, trained_rows
from seetune.commands.evaluate.served.endpoint import Endpoint
from seetune.config.runs import OpenedRun
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import EVALUATION_FILE
from seetune.core.findings import counted
from seetune.core.results import Answer
from seetune.core.source import ModelSource
from seetune.distributed.ranks import Ranks
from seetune.inference.evaluation import Evaluator
from seetune.inference.records import Evaluated, answering_settings, evaluation_of, rewards_digest
from seetune.inference.scoring import Scored
from seetune.reporting.evaluations import add_evaluation, add_served
from seetune.reporting.page import write_report


def evaluate_run(
    run: OpenedRun,
    rows: int | None,
    with_base: bool,
    with_loss: bool,
    endpoint: Endpoint | None,
    folder: Path,
    ranks: Ranks,
    watchdog: Reporter,
) -> None:
    with_loss = with_loss and run.config.stage.row_kind != "prompt"  # such a row has only a stand-in for its answer
    with claimed(folder, EVALUATION_FILE, run, ranks, watchdog) as (output, report), ExitStack() as held:
        served = None
        if not run.config.stage.has_answers and (endpoint or not with_loss):
            raise ConfigError(f"{NO_ANSWERS} Only their loss can be measured, so remove --endpoint and --no-loss.")
        if endpoint:
            # The OpenAI client takes a second to import.
            from seetune.commands.evaluate.served.run import ServedModel, find_server

            served = ServedModel(endpoint, ranks.leader_only(partial(find_server, endpoint, run, report)), report)
        prepared = prepare(run, partial(chosen_rows, rows=rows, report=report), with_base, with_loss, ranks, report)
        prepared = with_rewards(prepared, held)
        run, source, corpus, ids = prepared.run, prepared.source, prepared.corpus, prepared.ids
        shared = pictures_seen_in_training(run, corpus, ids)
        shared.announce(report, EVALUATION_FILE)
        if served:
            ranks.leader_only(partial(served.ask, prepared))
        scored = {name: Scored({}) for name in prepared.models.named}  # the results are stored in this order
        shuffled: dict[int, Answer] = {}

        def evaluate(name: str, evaluator: Evaluator) -> None:
            report(Note(f"Evaluating the {name} model on {counted(corpus.count_rows(ids), 'row')}."))
            scored[name] = evaluator.evaluate_once(ids, with_loss)
            if evaluator.has_control:
                shuffled.update(evaluator.shuffled(scored[name]))

        prepared.with_each_model(evaluate, with_control=True)
        report(Working("writing the results", slow=True))
        conditions = digest_of([_scoring_settings(run), str(prepared.models.precision), corpus.digest(ids)])
        evaluated = Evaluated(run.config, source, trained_rows(run), _changed_keys(run, source), conditions)
        judgement = ranks.leader_only(lambda: prepared.scoring.judged(scored, shuffled, corpus, evaluated.rows))

        def store() -> None:
            texts = [] if run.config.stage.has_answers else corpus.first_pieces(ids).tolist()
            evaluation = evaluation_of(evaluated, scored, judgement, corpus, prepared.drawn, shared, texts)
            if served:
                add_served(output, evaluation, served.beside(evaluation, scored["tuned"], prepared))
            else:
                add_evaluation(output, evaluation)

        ranks.leader_only(store)
        page = ranks.leader_only(lambda: write_report(folder))
        if run.folder and scored["tuned"].answers:
            report(Note(f"The answers, worst first, are in {page}."))


def _scoring_settings(run: OpenedRun) -> list[object]:
    """Returns the settings that a score of either model depends on, less `max_new_tokens`."""
    config, flat = run.config, run.config.flat()
    own = {key: flat[key] for key in ("seed", "loss_average", "task", "stage", *config.stage.evaluation_keys())}
    sections = [one.model_dump(mode="json") for one in (config.prompt, config.rows, run.base) if one]
    return [answering_settings(config), own, sections, *filter(None, [rewards_digest(config)])]


def _changed_keys(run: OpenedRun, source: ModelSource) -> list[str]:
    """Returns the keys in which the evaluated model is not the one that its run saved."""
    if run.record is None:
        return []
    stored, now = {"json_schema": None} | run.record.settings, answering_settings(run.config)
    now["quantization_bit"] = run.config.model.quantization_bit
    changed = [key for key, value in now.items() if stored.get(key, value) != value]
    if source.adapters and run.record.rests_on:
        changed += [difference.key for difference in run.record.rests_on.differences(source.with_first(-1))]
    return changed
