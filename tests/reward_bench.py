"""A run's rewards without its model, so that a test can give them any completions."""

import textwrap
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.inference.generation import Completion
from seetune.training.rewards.scoring import Rewards


def source_file(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(code))
    return str(path)


@dataclass
class Bench:
    rewards: Rewards
    examples: list
    family: object

    def scores(self, *answers, step=1):
        """Each answer is a text for the first row, or a row's number from 0 with a text."""
        pairs = [one if isinstance(one, tuple) else (0, one) for one in answers]
        ids = [self.family.tokenizer.encode(text, add_special_tokens=False) for _, text in pairs]
        completions = [Completion(own, text.strip(), "stop") for own, (_, text) in zip(ids, pairs, strict=True)]
        return self.rewards.score([self.examples[row] for row, _ in pairs], completions, step)

    def __call__(self, *answers, step=1):
        """Returns each reward's values by its name."""
        values = self.scores(*answers, step=step).values.T.tolist()
        listed = ([None if np.isnan(value) else value for value in own] for own in values)
        return dict(zip(self.rewards.names, listed, strict=True))


@contextmanager
def bench(settings):
    config, notes = resolve(settings | {"stage": "grpo"})
    family, _, corpus = read_inputs(config, notes, lambda _: None)
    with closing(Rewards(config.stage, corpus, family)) as rewards:
        yield Bench(rewards, [corpus.example(one) for one in sorted(corpus.train.tolist())], family)
