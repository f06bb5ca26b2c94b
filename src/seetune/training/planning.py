"""The plan of a run, and the checks that need both its settings and its data."""

import numpy as np

from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError, did_you_mean
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.inference.evaluation import TEACHER_FORCED, metric_name
from seetune.metrics.custom import metric_names
from seetune.model.cost import row_costs
from seetune.training.preparation import Prepared
from seetune.training.schedule import Course, rate_schedule
from seetune.training.stages import REGISTRY


def sizes_of(prepared: Prepared) -> Sizes:
    corpus, model_spec = prepared.corpus, prepared.model_spec
    costs = row_costs(corpus.lengths, corpus.patches, model_spec.skeleton, prepared.family, model_spec.selection)
    return sizes_at(costs, corpus, prepared.family)


def sizes_at(costs: np.ndarray, corpus: Corpus, family: Family) -> Sizes:
    first_media = corpus.column("first_media") * np.uint64(family.vision.separable)
    return Sizes(corpus.lengths, costs, first_media, corpus.column("prefix"), corpus.column("prefix_tokens"))


def plot_course(config: RunConfig, prepared: Prepared, sizes: Sizes, ranks: int) -> Course:
    corpus = prepared.corpus
    seeing = sorted(prepared.model_spec.selection.parts - {"language"})
    if seeing and not corpus.patches[corpus.train].any():
        raise ConfigError(
            f"The {seeing[0]} part is to train, but no training row has media, so it would learn nothing. "
            f"Add such rows, or set train_{seeing[0]}: frozen."
        )
    plan = Plan(corpus.train, sizes, config, ranks)
    return Course(plan, rate_schedule(config, plan.total_steps), best_metric(config, corpus))


def gain_of_grouping(config: RunConfig, prepared: Prepared, sizes: Sizes) -> float:
    """How many times fewer tokens `group_by_media` would compute."""
    if config.data.group_by_media or config.data.packing:
        return 1.0
    grouped = config.with_changes(group_by_media=True)
    plain_share, grouped_share = (Plan(prepared.corpus.train, sizes, c, 1).computed_share() for c in (config, grouped))
    return plain_share / grouped_share


def best_metric(config: RunConfig, corpus: Corpus) -> str:
    output = config.output
    metrics = ("loss", TEACHER_FORCED, *REGISTRY[config.stage.name].measure_names, *metric_names(output.custom_metric))
    names = {metric_name(group, metric): metric for group in corpus.evaluation for metric in metrics}
    written = output.metric_for_best_model.removeprefix("eval_")
    wanted = f"eval_{written}"
    if written == "accuracy" and "accuracy" not in metrics:  # LLaMA-Factory's name, unless it is the user's metric
        wanted = f"eval_{TEACHER_FORCED}"
    if names.get(wanted) == "box_iou" and not any(
        m.boxes for i in corpus.held_out().tolist() for m in corpus.example(i).sequences[0].media
    ):
        raise ConfigError("metric_for_best_model: box_iou needs evaluation rows with a box in their answer.")
    if wanted in names:
        return wanted
    if output.load_best_model_at_end or output.early_stopping_steps or output.changed("metric_for_best_model"):
        raise ConfigError(
            f"metric_for_best_model: this run has no '{wanted}'.{did_you_mean(wanted, names)} "
            f"It can report: {', '.join(names) or 'nothing, without rows to evaluate on'}."
        )
    return next(iter(names), wanted)
