"""`Runner.generate` on an architecture's toy, and the stock `generate` that it must agree with."""

import json
import shutil
from dataclasses import dataclass, field, replace

import pytest
import torch
import toys
from architectures import ARCHITECTURES, folder_of, rows, stock
from watching import before_pass

from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import GenerationSettings
from seetune.core.device import CPU
from seetune.core.events import ignore
from seetune.data.batching.collation import collate, decode
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.inference.answering_check import for_answers
from seetune.inference.generation import Request, Sampling, prompt_of
from seetune.inference.loading import load_runner, read_family
from seetune.inference.media_supply import HeldMedia
from seetune.inference.slots import Slots
from seetune.model.precision import Precision
from seetune.training.rollouts import Group, drawing_of

LENGTHS = (9, 2, 20, 5, 1, 7)
"""Of the answers, in turn. So rows leave at different times, and one answer is longer than the toys' windows."""


def rows_of(name):
    """Rows of every kind that the architecture takes."""
    with_video = "video" in ARCHITECTURES[name].media
    return rows.mixed(name) + (rows.with_video(rows.FRAME_SIDES.get(name))[::3] if with_video else [])


def greedy(prompts):
    lengths = (LENGTHS[number % len(LENGTHS)] for number in range(len(prompts)))
    samplings = (Sampling(GenerationSettings(max_new_tokens=length), 0, with_log_probs=True) for length in lengths)
    return list(map(Request, prompts, samplings))


def with_generation_config(name, folder, **keys):
    """A copy of the toy."""
    model = shutil.copytree(folder_of(name), folder / "model")
    (model / "generation_config.json").write_text(json.dumps(keys))
    return str(model)


def drawn(toy, count, temperature, at_once, longest, pack_tokens=10**6, **keys):
    """So many completions for each of the toy's prompts in turn."""
    settings = GenerationSettings(max_new_tokens=longest, **keys)
    prompts = [prompt for prompt in toy.prompts for _ in range(count)]
    requests = [Request(prompt, Sampling(settings, seed, with_log_probs=True)) for seed, prompt in enumerate(prompts)]
    return toy.answers(requests, at_once, pack_tokens=pack_tokens, drawing=drawing_of(toy.runner.family, temperature))


class Toy:
    """A loaded model, and the prompts of some rows."""

    def __init__(self, name, data, folder, device=CPU, dtype=torch.float32, **keys):
        self.name, self.rows = name, data
        given = {"model_name_or_path": str(folder_of(name)), "dataset": str(toys.write_rows(folder / "r.jsonl", data))}
        config, ranks = resolve(given | keys)[0], Ranks(device)
        family = read_family(config.model, config, ignore)
        family = for_answers(family, ranks, ignore, with_video=any(row.get("videos") for row in data))
        self.runner = load_runner(config.model, family, config, Precision(dtype), ranks, ignore)
        corpus = Corpus(config, family, ignore, language_trains=True)
        self.prompts = [prompt_of(corpus.example(number).sequences[0], family) for number in range(len(data))]
        media = [item for prompt in self.prompts for item in prompt.media]
        self.pixels = {item.identity: family.vision.pixels(item, decode(item, 60)) for item in media}

    def answers(self, requests, at_once, **options):
        return self.runner.generate(requests, HeldMedia(self.pixels), Slots(at_once), **options)

    def stock_prompt(self, number):
        """The stock processor's output for that row, up to its last answer."""
        (inputs, labels), length = stock.encode(self.name, self.rows[number]), len(self.prompts[number])
        assert inputs["input_ids"][0, :length].tolist() == self.prompts[number].input_ids.tolist()
        return stock.first_tokens(inputs, labels, length)

    def stock_log_softmax(self, model, number, tokens):
        """What `model` finds likely at each place of that row's answer, if the answer has those tokens."""
        start = len(self.prompts[number])
        output = model.generate(
            **self.stock_prompt(number),
            prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - start]],
            max_new_tokens=len(tokens),
            eos_token_id=None,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(output.logits).log_softmax(1)

    def stock_distribution(self, model, number, tokens, temperature):
        """As `stock_log_softmax`, at that temperature and without the tokens that mark media."""
        scores = self.stock_log_softmax(model, number, tokens) / temperature
        scores[:, [token for token in self.runner.family.vision.media_ids if token < scores.shape[1]]] = -torch.inf
        return scores.log_softmax(1)

    def trainers_log_probs(self, number, completion, temperature):
        prompt, family = self.prompts[number], self.runner.family
        example = Group(None, prompt, []).example(completion, {})
        batch = collate([example], [self.pixels[media.identity] for media in prompt.media], family)
        batch = replace(batch, drawing=drawing_of(family, temperature)).to(self.runner.ranks.device)
        return self.runner.forward(batch).log_probs.tolist()

    def assert_drawn_as_scored(self, model, completions, temperature, tolerance=1e-4):
        """The trainer and `model`, which takes each alone, give the sampler's log-probabilities and entropies."""
        for place, one in enumerate(completions):
            number = place * len(self.prompts) // len(completions)
            wanted = self.stock_distribution(model, number, one.token_ids, temperature)
            log_probs = wanted.gather(1, torch.tensor(one.token_ids)[:, None])[:, 0].tolist()
            entropies = torch.special.entr(wanted.exp()).sum(1).tolist()
            assert one.log_probs == pytest.approx(log_probs, abs=tolerance), f"row {number}"
            assert one.entropies == pytest.approx(entropies, abs=tolerance), f"row {number}"
            trainers = self.trainers_log_probs(number, one, temperature)
            assert one.log_probs == pytest.approx(trainers, abs=tolerance), f"row {number}"

    def assert_stock_answers(self, model, requests, answers, tolerance=2e-4):
        """The same tokens with the same log-probabilities as `model` gives for each row alone."""
        own = {"suppress_tokens": sorted(self.runner.family.vision.slot_ids), "do_sample": False, "use_cache": True}
        own["eos_token_id"] = self.runner.model.stock.generation_config.eos_token_id
        for number, (request, answer) in enumerate(zip(requests, answers, strict=True)):
            chosen = request.sampling.settings.model_dump(include={"max_new_tokens", "repetition_penalty"})
            output = model.generate(
                **self.stock_prompt(number), **own, **chosen, output_logits=True, return_dict_in_generate=True
            )
            tokens = output.sequences[0, len(request.prompt) :]
            log_probs = torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
            assert answer.token_ids == tokens.tolist(), f"row {number}"
            assert answer.log_probs == pytest.approx(log_probs.tolist(), abs=tolerance), f"row {number}"


@dataclass
class Work:
    """What the model is given within a `with` block."""

    tokens: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    """Both for each pass."""
    encoded: int = 0
    """The pictures and videos that went through the vision encoder."""

    def __enter__(self):
        self._hook = before_pass(self._note)
        return self

    def __exit__(self, *_):
        self._hook.remove()

    def _note(self, _, batch):
        self.tokens.append(len(batch.input_ids))
        self.rows.append(len(batch.rows))
        self.encoded += batch.fresh
