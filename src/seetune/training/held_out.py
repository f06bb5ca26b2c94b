"""What a run does with its held-out rows: evaluations while it trains, and answers at its end."""

from dataclasses import dataclass

import numpy as np

from seetune.config.model_record import model_in
from seetune.config.schema import RunConfig
from seetune.core.answers import Answer
from seetune.core.events import Working
from seetune.core.output import OutputFolder
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.step_loader import StepLoader
from seetune.data.known_rows import KnownRows
from seetune.inference.evaluation import Evaluation
from seetune.inference.metrics import summary
from seetune.inference.passes import TEACHER_FORCED, Passes
from seetune.inference.scoring import Evaluated, answerer_of, generated_names, write_evaluation, write_predictions
from seetune.model.source import identify
from seetune.training.preparation import Prepared


@dataclass(frozen=True)
class HeldOut:
    config: RunConfig
    prepared: Prepared
    feed: StepLoader
    passes: Passes

    def evaluation(self, sizes: Sizes, largest_pack: int | None, best_metric: str) -> Evaluation:
        longest = max((int(sizes.tokens[ids].max()) for ids in self.feed.corpus.evaluation.values()), default=1)
        pack_tokens, output = self.config.hardware.per_device_eval_batch_size * longest, self.config.output
        pack_tokens = min(pack_tokens, self.config.evaluation_tokens)
        generates = (
            output.predict_with_generate or output.custom_metric or best_metric.endswith(generated_names(output))
        )
        return Evaluation(
            self.passes,
            self.feed,
            sizes,
            min(pack_tokens, largest_pack or pack_tokens),
            recurs=output.evaluates_again,
            teacher_forced=output.compute_accuracy or best_metric.endswith(TEACHER_FORCED),
            score_answers=(lambda ids: summary(list(self._answers(ids).values()))) if generates else None,
        )

    def predict(self, output: OutputFolder, rows: KnownRows | None) -> dict[str, float]:
        """With `rows`, the model is the result in that folder, and the answers are its evaluation too."""
        config, feed = self.config, self.feed
        if not config.output.do_predict:
            return {}
        answers = self._answers(feed.corpus.held_out())
        metrics = summary(list(answers.values()))

        def write() -> None:
            write_predictions(output, answers)
            if rows:
                result = config.with_changes(**model_in(output.path, config.model))
                model = Evaluated(config, identify(result.model), rows)
                write_evaluation(output, model, {"tuned": metrics}, {"tuned": answers}, feed.corpus)

        feed.report(Working("writing the results", slow=True))
        feed.ranks.leader_only(write)
        return {f"predict_{name}": value for name, value in metrics.items()}

    def _answers(self, ids: np.ndarray) -> dict[int, Answer]:
        family, custom = self.prepared.family, self.prepared.custom_metrics
        return answerer_of(self.passes.engine, family, self.feed, self.config, custom)(ids)
