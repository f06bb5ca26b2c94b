"""What a run does with its held-out rows: evaluations while it trains, and answers at its end."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seetune.api.preparation import Prepared
from seetune.api.scoring import answerer_of, generated_names, write_evaluation, write_predictions
from seetune.config.schema import RunConfig
from seetune.core.answers import Answer
from seetune.core.events import Working
from seetune.data.spreading import Sizes
from seetune.inference.metrics import summary
from seetune.training.evaluation import Evaluation
from seetune.training.feed import Feed
from seetune.training.passes import TEACHER_FORCED, Passes


@dataclass(frozen=True)
class HeldOut:
    config: RunConfig
    prepared: Prepared
    feed: Feed
    passes: Passes

    def evaluation(self, sizes: Sizes, largest_pack: int | None, best_metric: str) -> Evaluation:
        longest = max((int(sizes.tokens[ids].max()) for ids in self.feed.corpus.evaluation.values()), default=1)
        pack_tokens, output = self.config.hardware.per_device_eval_batch_size * longest, self.config.output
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

    def predict(self, folder: Path) -> dict[str, float]:
        config, feed = self.config, self.feed
        if not config.output.do_predict:
            return {}
        answers = self._answers(feed.corpus.held_out())
        metrics = summary(list(answers.values()))

        def write() -> None:
            write_predictions(folder, answers)
            if config.output.do_train:
                write_evaluation(folder, {"tuned": metrics}, {"tuned": answers}, feed, config.media.media_timeout)

        feed.report(Working("writing the results", slow=True))
        feed.ranks.leader_only(write)
        return {f"predict_{name}": value for name, value in metrics.items()}

    def _answers(self, ids: np.ndarray) -> dict[int, Answer]:
        family, custom = self.prepared.family, self.prepared.custom_metrics
        return answerer_of(self.passes.engine, family, self.feed, self.config, custom)(ids)
