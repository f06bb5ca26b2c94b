"""Sampling under a `Drawing`: the sampler, the trainer and the stock model agree on the distribution of each token."""

import shutil
from collections import Counter

import pytest
import torch
import transformers
from answering import Toy, Work, drawn, rows_of, with_generation_config
from architectures import TRAINED, folder_of, rows, runs, stock
from factors import tiers
from ranks import ENGINES, train_on
from sampling_runs import REWARD, drawn_tokens
from torch.nn.modules.module import register_module_forward_pre_hook
from watching import before_pass

import seetune
from seetune.core.errors import NonFiniteError
from seetune.training.rollouts import drawing_of

ON_ENGINE, ON_STOCK = "qwen2_5_vl", "paligemma"
OFTEN = list(range(0, 1500, 5))
"""As stop tokens, they end a completion after about five tokens."""
NARROWING = {"do_sample": True, "top_k": 1, "top_p": 0.001, "min_p": 0.9, "typical_p": 0.1, "temperature": 0.01}
NARROWING |= {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1, "min_new_tokens": 6, "min_length": 500}
NARROWING |= {"suppress_tokens": list(range(100)), "begin_suppress_tokens": list(range(200)), "bad_words_ids": [[101]]}
NARROWING |= {"num_beams": 2, "num_return_sequences": 2, "guidance_scale": 2.0, "stop_strings": ["a"], "max_length": 3}


def tokens_of(completions):
    return [one.token_ids for one in completions]


@pytest.mark.parametrize("name", tiers(quick=[ON_ENGINE, "qwen3_5", ON_STOCK, "llama32_vision"], full=TRAINED))
def test_sampler_trainer_and_stock_model_agree(name, tmp_path):
    """Seven slots take two groups and part of a third, and rows end at different times."""
    model = with_generation_config(name, tmp_path, eos_token_id=OFTEN)
    toy = Toy(name, rows_of(name), tmp_path, model_name_or_path=model)
    completions = drawn(toy, count=3, temperature=2.5, at_once=7, longest=5)
    assert {one.finish_reason for one in completions} == {"stop", "length"}
    toy.assert_drawn_as_scored(stock.load(name), completions, temperature=2.5)


@pytest.mark.parametrize("name", [ON_ENGINE, ON_STOCK])
class TestEitherPath:
    def test_tokens_come_as_often_as_they_are_likely(self, name, tmp_path):
        toy, count = Toy(name, rows.single_image_rows()[:1], tmp_path), 1500
        times = Counter(one.token_ids[0] for one in drawn(toy, count, temperature=0.8, at_once=500, longest=1))
        wanted = count * toy.stock_distribution(stock.load(name), 0, [0], temperature=0.8)[0].exp()
        found = torch.tensor([float(times[token]) for token in range(len(wanted))])
        assert not found[wanted == 0].any()
        often = wanted > 5
        wanted, found = (torch.cat([one[often], one[~often].sum()[None]]) for one in (wanted, found))
        degrees = len(wanted) - 1
        assert degrees > 5
        assert ((found - wanted) ** 2 / wanted).sum() < degrees + 4 * (2 * degrees) ** 0.5  # Pearson's test

    def test_no_setting_changes_the_draw_or_its_path(self, name, tmp_path):
        found = []
        for keys, settings in (({}, {}), (NARROWING, {"json_schema": {"type": "boolean"}, "top_k": 1})):
            model = with_generation_config(name, tmp_path / str(len(found)), eos_token_id=OFTEN, **keys)
            toy = Toy(name, rows.single_image_rows()[:2], tmp_path, model_name_or_path=model)
            with Work() as work:
                found.append((drawn(toy, count=4, temperature=1.3, at_once=8, longest=8, **settings), work.tokens))
        assert found[0] == found[1]
        assert toy.runner.model.stock.generation_config.top_k == 1
        assert len({one.text for one in found[0][0]}) > 4

    def test_a_completion_does_not_depend_on_its_neighbours(self, name, tmp_path):
        model = with_generation_config(name, tmp_path, eos_token_id=OFTEN)
        toy = Toy(name, rows_of(name)[:3], tmp_path, model_name_or_path=model)
        alone, *together = (drawn(toy, count=3, temperature=3, at_once=slots, longest=6) for slots in (1, 2, 9))
        assert [tokens_of(alone)] * 2 == list(map(tokens_of, together))
        assert not any(token in OFTEN for one in alone for token in one.token_ids[:-1])
        assert len({one.token_ids[-1] for one in alone if one.finish_reason == "stop"}) > 2

    def test_scores_that_are_not_finite_name_the_row(self, name, tmp_path):
        toy = Toy(name, rows.single_image_rows()[:1], tmp_path)
        toy.runner.model.head_weight().data[7] = torch.nan
        with pytest.raises(NonFiniteError, match="row 1"):
            drawn(toy, count=2, temperature=1, at_once=2, longest=3)

    def test_a_token_that_the_tokenizer_lacks_is_kept_and_has_no_text(self, name, tmp_path):
        folder, model = shutil.copytree(folder_of(name), tmp_path / "model"), stock.load(name)
        known = model.get_output_embeddings().out_features
        model.resize_token_embeddings(2 * known, mean_resizing=False)
        model.save_pretrained(folder)
        toy = Toy(name, rows.single_image_rows()[:1], tmp_path, model_name_or_path=str(folder))
        completions = drawn(toy, count=4, temperature=2, at_once=4, longest=4)
        assert max(max(one.token_ids) for one in completions) >= known
        toy.assert_drawn_as_scored(model, completions, temperature=2)
        text_of = toy.runner.family.renderer.text_of
        assert all(one.text == text_of([n for n in one.token_ids if n < known]).strip() for one in completions)


@pytest.mark.parametrize("name", [ON_ENGINE, "qwen3_5", ON_STOCK])
def test_every_layer_reads_a_groups_prompt_once(name, tmp_path):
    toy, read = Toy(name, rows.single_image_rows()[:1], tmp_path), Counter()
    layers = toy.runner.family.decoder.layers(toy.runner.model.stock)
    linear = {module for module in layers.modules() if isinstance(module, torch.nn.Linear)} | set(layers)

    def note(module, arguments):
        if module in linear:
            read[module] += arguments[0].shape[:-1].numel()

    with register_module_forward_pre_hook(note):
        drawn(toy, count=4, temperature=1, at_once=4, longest=1, pack_tokens=1)
    assert max(read.values()) == len(toy.prompts[0])


@pytest.mark.parametrize("name", tiers(quick=["qwen3_5"], full=["gemma3", "llama4", "lfm2_vl"]))
def test_completions_share_their_work_while_they_are_equal(name, tmp_path):
    toy = Toy(name, rows.single_image_rows()[:1], tmp_path)
    with Work() as work:
        completions = drawn(toy, count=8, temperature=0.25, at_once=8, longest=6)
    beginnings = [{tuple(one[:end]) for one in tokens_of(completions) if len(one) > end} for end in range(1, 6)]
    assert work.tokens == [len(toy.prompts[0]), *map(len, beginnings)]
    assert work.tokens[1] < work.tokens[-1]
    toy.assert_drawn_as_scored(stock.load(name), completions, temperature=0.25, tolerance=1e-3)


def test_the_empty_line_around_gemmas_pictures_can_be_drawn(tmp_path):
    """A tokenizer may have runs of line breaks among its added tokens."""
    folder = shutil.copytree(folder_of("gemma3"), tmp_path / "model")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), stock.load("gemma3")
    tokenizer.add_tokens(["\n\n"])
    model.resize_token_embeddings(max(len(tokenizer), model.get_input_embeddings().num_embeddings), mean_resizing=False)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    family = Toy("gemma3", rows.single_image_rows()[:1], tmp_path, model_name_or_path=str(folder)).runner.family
    banned = tokenizer.convert_ids_to_tokens(drawing_of(family, 1).banned.tolist())
    assert sorted(banned) == ["<end_of_image>", "<image_soft_token>", "<start_of_image>"]


def test_attention_spans_no_slot_whose_completion_has_ended(tmp_path):
    model = with_generation_config(ON_ENGINE, tmp_path, eos_token_id=OFTEN)
    toy, running = Toy(ON_ENGINE, rows.single_image_rows()[:2], tmp_path, model_name_or_path=model), []
    with before_pass(lambda _, batch: running.append(batch.segments.cache.running)):
        drawn(toy, count=4, temperature=3, at_once=8, longest=12)
    assert len(set(map(len, running))) > 4
    assert all(slots == list(range(len(slots))) for slots in running)


@pytest.mark.full
@pytest.mark.parametrize(("name", "engine"), [("llama32_vision", "fsdp3"), (ON_STOCK, "deepspeed3")])
def test_sharded_ranks_draw_what_one_rank_draws_with_the_stock_model(job, name, engine, tmp_path):
    """The ranks have other numbers of rows and of pictures, and their completions end at different times."""
    own = {"model_name_or_path": with_generation_config(name, tmp_path, eos_token_id=OFTEN), "memory_budget": 4096}
    own |= {"stage": "grpo", "reward_funcs": REWARD, "num_generations": 3, "max_steps": 1}
    own |= {"max_completion_length": 8, "gradient_accumulation_steps": 1}
    settings = job(rows=rows_of(name)[:3], **runs.with_lora() | own)

    alone = seetune.train(settings, per_device_train_batch_size=4, output_dir=str(tmp_path / "alone"))
    train_on(2)(settings | ENGINES[engine] | {"per_device_train_batch_size": 2})
    assert drawn_tokens(settings["output_dir"]) == drawn_tokens(alone.output_dir)
