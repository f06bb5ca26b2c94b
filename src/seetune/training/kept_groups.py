"""Which groups of completions a run keeps for its report, and what it keeps of them."""

import json
import math
from collections import Counter
from dataclasses import replace

from seetune.core.events import Rewarded, RewardedGroup, Sampled
from seetune.data.batching.plan import Plan
from seetune.data.detections import detections_in
from seetune.inference.generation import prompt_of
from seetune.inference.tasks import label_of, picture_of, true_boxes
from seetune.inference.thumbnails import thumbnails
from seetune.reporting.groups import KeptCompletion, KeptGroup
from seetune.training.planning import Run

GROUPS_OF_A_STEP = 3
MOST_COMPLETIONS = 16


def kept_groups(event: Sampled, run: Run, plan: Plan) -> list[KeptGroup]:
    """Returns some groups at each tenth of the run, and none between. Those with a signal come first.

    Steps 1, 2, 4, 8 and so on have some too, so that a run which has ended early has a middle and an end to show.
    """
    step, total = event.step, plan.total_steps
    if step.bit_count() > 1 and 10 * step // total == 10 * (step - 1) // total:
        return []
    groups = sorted(event.groups, key=lambda group: not any(one.advantage for one in group.completions))
    return [_kept(group, run, plan.epoch(step)) for group in groups[:GROUPS_OF_A_STEP]]


def _kept(group: RewardedGroup, run: Run, epoch: int) -> KeptGroup:
    family, origin, renderer = run.family, group.origin, run.family.renderer
    example = run.augmenter.augmented(group.example_id, run.corpus.example(group.example_id), epoch)
    prompt, label = prompt_of(example.sequences[0], family), label_of(example, family)
    solution = example.written.solution if example.written else label
    if not isinstance(solution, str):
        solution = "" if solution is None else json.dumps(solution, ensure_ascii=False, default=str)
    different = _different(group.completions)
    left_out = max(len(different) - MOST_COMPLETIONS, 0)
    del different[MOST_COMPLETIONS // 2 : MOST_COMPLETIONS // 2 + left_out]
    kept = KeptGroup(
        origin.dataset,
        origin.file,
        origin.row,
        media=[media.source.files[0] for media in prompt.media],
        pictures=thumbnails(example, run.config.media.media_timeout),
        prompt=renderer.text_of(prompt.input_ids.tolist()),
        solution=solution,
        completions=different,
        left_out=left_out,
    )
    picture, task = picture_of(example, family), run.scoring.trained
    if not (picture and task and task.kind == "boxes"):
        return kept
    true = true_boxes(example, renderer.without_thought(label), family)
    found = detections_in(renderer.without_thought(different[0].text), picture, family.vision)
    return replace(kept, picture_size=list(picture.source.file_size), label_boxes=true, boxes=found)


def _different(completions: tuple[Rewarded, ...]) -> list[KeptCompletion]:
    def key(one: Rewarded) -> tuple[object, ...]:
        return one.text, one.finish_reason, one.advantage, *one.rewards.values()

    counts, different = Counter(map(key, completions)), {key(one): one for one in completions}
    kept = (
        KeptCompletion(one.text, counts[own], one.finish_reason == "length", one.rewards, one.reward, one.advantage)
        for own, one in different.items()
    )
    return sorted(kept, key=lambda one: (math.inf if one.reward is None else -one.reward, -one.count))
