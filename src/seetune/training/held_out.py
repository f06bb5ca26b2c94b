"""What a run does with its held-out rows: evaluations while it trains, and answers at its end."""

from seetune.config.model_record import model_in
from seetune.core.events import Working
from seetune.core.output import OutputFolder
from seetune.data.known_rows import KnownRows
from seetune.inference.evaluation import TEACHER_FORCED, Evaluator, metric_name
from seetune.inference.records import Evaluated, write_evaluation, write_predictions
from seetune.metrics.custom import metric_names
from seetune.model.source import identify


def evaluate_held_out(evaluator: Evaluator, best_metric: str, step: int) -> dict[str, float]:
    """Returns the metrics of every evaluation set: those that the settings ask for, and `best_metric`."""
    settings = evaluator.config.output
    asks_for_answers = settings.predict_with_generate or bool(settings.custom_metric)
    with_answers = asks_for_answers or best_metric.endswith(metric_names(settings.custom_metric))
    found: dict[str, float] = {}
    for group, ids in evaluator.feed.corpus.evaluation.items():
        metrics, _ = evaluator.evaluate(ids, step, with_loss=True, with_answers=with_answers)
        if not (settings.compute_accuracy or best_metric.endswith(TEACHER_FORCED)):
            del metrics[TEACHER_FORCED]
        found |= {metric_name(group, name): value for name, value in metrics.items()}
    return found


def predict(evaluator: Evaluator, output: OutputFolder, rows: KnownRows | None) -> dict[str, float]:
    """Writes the answers that `do_predict` asks for, and returns their metrics.

    With `rows`, the model is the result in that folder, and the answers are stored as its evaluation too.
    """
    config, feed = evaluator.config, evaluator.feed
    if not config.output.do_predict:
        return {}
    metrics, answers = evaluator.evaluate(feed.corpus.held_out(), with_loss=False, with_answers=True)

    def write() -> None:
        write_predictions(output, answers)
        if rows:
            result = model_in(output.path, config.model)
            model = Evaluated(config, identify(result), rows)
            write_evaluation(output, model, {"tuned": metrics}, {"tuned": answers}, feed.corpus)

    feed.report(Working("writing the results", slow=True))
    feed.ranks.leader_only(write)
    return {f"predict_{name}": value for name, value in metrics.items()}
