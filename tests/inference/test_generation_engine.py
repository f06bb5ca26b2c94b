"""The generation engine: the stock model's answers, whichever rows run together, and no work that is done twice."""

import json
import shutil
from pathlib import Path

import pytest
import reference
import torch
import toys
from answering import Toy, Work, greedy, rows_of
from architectures import ARCHITECTURES, TRAINED, folder_of, rows, runs, stock, table
from factors import tiers
from harness import ALL_FULL, json_of, modes
from peft import LoraConfig, get_peft_model
from ranks import ENGINES, start, train_on
from torch.nn.modules.module import register_module_forward_pre_hook
from toys import chat
from watching import after_pass, before_pass, once_loaded

import seetune
from seetune.config.schema import GenerationSettings
from seetune.core.cache import cache_place
from seetune.inference.evaluation import ANSWERS_PER_SLOT
from seetune.inference.generation import Request, Sampling
from seetune.inference.media_supply import HeldMedia
from seetune.inference.sampling import Sampler, choose
from seetune.inference.slots import Slots
from seetune.model.adapter_use import adapter_off, merge_where_exact
from seetune.model.states import bytes_per_token

WITH_OWN_FILE = [name for name in TRAINED if not ARCHITECTURES[name].parts]
SAMPLED = GenerationSettings(max_new_tokens=8, temperature=2, top_p=0.9)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Toy("qwen2_5_vl", rows.mixed("qwen2_5_vl"), tmp_path_factory.mktemp("qwen"))


def tokens_of(answers):
    return [answer.token_ids for answer in answers]


def by_row(answers):
    return {answer.row: answer.predict for answer in answers}


def predicted(output):
    lines = Path(output, "generated_predictions.jsonl").read_text().split("\n")[:-1]
    return {line["row"]: line["predict"] for line in map(json.loads, lines)}


def untuned(name, data, folder):
    """The settings for `eval` of a toy on those rows."""
    held_out = toys.write_rows(folder / "r.jsonl", data)
    return {"model_name_or_path": folder_of(name), "eval_dataset": held_out, "max_new_tokens": 1, "use_cpu": True}


def for_tokens(prompts, lengths):
    samplings = (Sampling(GenerationSettings(max_new_tokens=length), 0) for length in lengths)
    return list(map(Request, prompts, samplings))


@pytest.mark.parametrize("name", tiers(quick=["qwen2_5_vl", "qwen3_5", "gemma3", "gemma2_text"], full=TRAINED))
def test_greedy_answers_are_the_stock_models(name, tmp_path):
    toy = Toy(name, rows_of(name), tmp_path)
    requests = greedy(toy.prompts)
    with Work() as work:
        answers = toy.answers(requests, at_once=3)
    toy.assert_stock_answers(stock.load(name), requests, answers)
    assert bool(work.tokens) == (table.read()[ARCHITECTURES[name].title]["Packs"] == "yes")


@pytest.mark.parametrize(
    ("name", "dora"),
    tiers(quick=[("smolvlm", False)], full=[("qwen2_vl", True), *((name, False) for name in WITH_OWN_FILE)]),
)
def test_with_an_adapter_apart_off_and_merged(job, name, dora, tmp_path):
    data = rows_of(name)
    own = {"model_name_or_path": str(folder_of(name)), "memory_budget": 4096} | modes("lora", "lora", "lora")
    output = seetune.train(job(rows=data, **own, **runs.with_lora(), use_dora=dora)).output_dir
    toy, tuned = Toy(name, data, tmp_path, adapter_name_or_path=str(output)), reference.load(folder_of(name), output)
    requests = greedy(toy.prompts)
    with adapter_off(toy.runner.module):
        of_base = toy.answers(requests, at_once=3)
    apart = toy.answers(requests, at_once=3)
    merge_where_exact(toy.runner.module)
    assert tokens_of(apart) != tokens_of(of_base)
    toy.assert_stock_answers(stock.load(name), requests, of_base)
    toy.assert_stock_answers(tuned, requests, apart)
    toy.assert_stock_answers(tuned, requests, toy.answers(requests, at_once=3))


def test_another_tools_adapter_on_a_tied_head(tmp_path):
    """It counts in the loss too, and merging it must not change the embedding."""
    name, data, adapter = "smollm2_text", rows.text_rows(), str(tmp_path / "adapter")
    model = stock.load(name)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))
    tuned.save_pretrained(adapter, save_embedding_layers=False)
    toy = Toy(name, data, tmp_path, adapter_name_or_path=adapter)
    merge_where_exact(toy.runner.module)
    requests = greedy(toy.prompts)
    toy.assert_stock_answers(tuned, requests, toy.answers(requests, at_once=2))

    given = {"model_name_or_path": folder_of(name), "adapter_name_or_path": adapter, "max_new_tokens": 1}
    result = seetune.eval(given, eval_dataset=toys.write_rows(tmp_path / "rows.jsonl", data), use_cpu=True)
    assert result.tuned["loss"] == pytest.approx(stock.gradient_of(tuned, name, data)[0], rel=1e-5)
    assert result.base["loss"] == pytest.approx(stock.toy_gradient(name, data)[0], rel=1e-5)


@pytest.mark.parametrize("name", ["llama32_vision", "phi3_text"])
def test_the_stock_model_gets_no_batch_whose_rows_change_each_other(name, tmp_path):
    toy = Toy(name, [*rows.mixed(name), chat("A long question. " * 20, "Yes.")], tmp_path)
    sampling = Sampling(GenerationSettings(max_new_tokens=4), 0, with_log_probs=True)
    requests = [Request(prompt, sampling) for prompt in toy.prompts]
    toy.assert_stock_answers(stock.load(name), requests, toy.answers(requests, at_once=8))


def test_the_safe_attention(tmp_path):
    toy = Toy("gemma3", rows.mixed("gemma3")[:4], tmp_path, flash_attn="disabled")
    requests = greedy(toy.prompts)
    assert toy.runner.model.kernel == "plain"
    toy.assert_stock_answers(stock.load("gemma3"), requests, toy.answers(requests, at_once=2))


def test_a_repetition_penalty(qwen):
    sampling = Sampling(GenerationSettings(max_new_tokens=12, repetition_penalty=1.5), 0, with_log_probs=True)
    requests = [Request(prompt, sampling) for prompt in qwen.prompts[:4]]
    answers = qwen.answers(requests, at_once=3)
    qwen.assert_stock_answers(stock.load(qwen.name), requests, answers)
    assert tokens_of(answers) != tokens_of(qwen.answers(for_tokens(qwen.prompts[:4], [12] * 4), at_once=3))


def test_a_rule_in_the_checkpoints_generation_config_still_holds(qwen, tmp_path):
    (free,) = qwen.answers(for_tokens(qwen.prompts[:1], [1]), at_once=1)
    model = shutil.copytree(folder_of(qwen.name), tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"begin_suppress_tokens": free.token_ids}))
    toy = Toy(qwen.name, qwen.rows[:1], tmp_path, model_name_or_path=str(model))
    requests = greedy(toy.prompts)
    (answer,) = toy.answers(requests, at_once=1)
    assert answer.token_ids[:1] != free.token_ids
    toy.assert_stock_answers(stock.load(qwen.name, model), requests, [answer])


class TestSampling:
    @pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma2_text"])
    def test_an_answer_depends_on_its_seed_and_not_on_its_neighbours(self, name, tmp_path):
        toy = Toy(name, rows.text_rows(), tmp_path)
        requests = [Request(prompt, Sampling(SAMPLED, seed)) for prompt in toy.prompts for seed in (1, 2)]
        alone = tokens_of(toy.answers(requests, at_once=1))
        assert len(set(map(tuple, alone))) == len(requests)
        assert tokens_of(toy.answers(requests[::-1], at_once=3)) == alone[::-1]
        assert tokens_of(toy.answers([*greedy(toy.prompts), *requests], at_once=5))[len(toy.prompts) :] == alone

    @pytest.mark.parametrize(
        ("options", "weights"),
        [
            ({}, [1, 8, 2, 4]),
            ({"temperature": 0.5}, [1, 64, 4, 16]),
            ({"top_k": 3}, [0, 8, 2, 4]),
            ({"top_p": 0.7}, [0, 8, 0, 4]),
        ],
    )
    def test_tokens_come_as_often_as_they_should(self, options, weights):
        settings, draws = GenerationSettings(**{"temperature": 1, "top_p": 1, "top_k": 0} | options), 4000
        scores = torch.tensor([1.0, 8, 2, 4]).log().repeat(draws, 1)
        counts = choose(scores, [Sampler(Sampling(settings, seed)) for seed in range(draws)]).bincount(minlength=4)
        assert (counts / draws).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
        assert (counts == 0).tolist() == [not weight for weight in weights]

    @pytest.mark.parametrize("name", ["smollm2_text", "gemma2_text"], ids=["engine", "stock"])
    def test_nan_scores_are_an_error_that_names_the_row(self, name, tmp_path):
        toy = Toy(name, [chat("Fine?", "Yes."), chat("Not ~ fine?", "No."), chat("Well?", "Yes.")], tmp_path)
        (spoilt,) = toy.runner.family.tokenizer.encode("~", add_special_tokens=False)
        requests = [Request(prompt, Sampling(SAMPLED, 1, with_log_probs=True)) for prompt in toy.prompts]
        embedding = toy.runner.model.stock.get_input_embeddings()
        embedding.register_forward_hook(lambda _, ids, out: out.masked_fill((ids[0] == spoilt)[..., None], torch.nan))
        assert toy.runner.runs_on_engine(SAMPLED) == (name == "smollm2_text")
        with pytest.raises(seetune.NonFiniteError, match=f"NaN or infinite for {toy.prompts[1].origin}.*bfloat16"):
            toy.answers(requests, at_once=3)


class TestWork:
    def test_a_waiting_row_takes_the_place_of_one_that_has_ended(self, qwen):
        lengths = [6, 2, 3, 1]
        with Work() as work:
            answers = qwen.answers(for_tokens(qwen.prompts[:4], lengths), at_once=2)
        assert list(map(len, tokens_of(answers))) == lengths
        assert work.rows == [2] * 6

    def test_a_token_takes_one_product_with_the_head(self, qwen):
        head = qwen.runner.model.head_weight()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            qwen.answers(for_tokens(qwen.prompts[:1], [3]), at_once=1)
        shapes = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
        assert [left[0] for left, right, *_ in shapes if right == list(head.T.shape)] == [1, 1, 1]

    def test_a_pass_reads_no_more_prompts_than_a_pack_holds(self, qwen):
        requests = greedy(qwen.prompts)
        with Work() as work:
            answers = qwen.answers(requests, at_once=8, pack_tokens=1)
        assert work.rows[:2] == [1, 2]
        assert tokens_of(answers) == tokens_of(qwen.answers(requests, at_once=8))

    @pytest.mark.parametrize("at_once", [1, 4])
    def test_a_common_prefix_is_read_once(self, qwen, at_once):
        prompt = qwen.prompts[1]
        with Work() as work:
            qwen.answers(for_tokens([prompt] * 4, [1] * 4), at_once)
        assert (sum(work.tokens), work.encoded) == (len(prompt) + 3, 1)

    def test_pictures_with_the_same_tokens_are_not_taken_for_each_other(self, tmp_path):
        data = toys.alike_rows([str(toys.noise(tmp_path / f"{name}.png", 56, 56)) for name in "ab"])
        toy = Toy("qwen2_vl", data, tmp_path)
        requests = greedy(toy.prompts)
        with Work() as work:
            answers = toy.answers(requests, at_once=3)
        toy.assert_stock_answers(stock.load(toy.name), requests, answers)
        assert work.encoded == 2

    def test_the_cache_stays_in_place_while_rows_come_and_go(self, qwen):
        slots, seen = Slots(3), set()

        def note(*_):
            seen.add(tuple((tensor.data_ptr(), tensor.shape) for tensor in slots.cache.tensors.values()))

        longest_first = sorted(qwen.prompts, key=len, reverse=True)
        with before_pass(note):
            qwen.runner.generate(greedy(longest_first), HeldMedia(qwen.pixels), slots)
        assert len(seen - {()}) == 1

    @pytest.mark.parametrize("name", tiers(quick=["qwen3_5", "gemma3"], full=["qwen2_vl", "lfm2_vl", "bamba_text"]))
    def test_the_planner_knows_what_a_token_takes_in_the_cache(self, name, tmp_path):
        toy, slots = Toy(name, rows.text_rows(), tmp_path), Slots(2)
        toy.runner.generate(greedy(toy.prompts), HeldMedia(), slots)
        model, cache = toy.runner.model.stock, slots.cache
        counted = bytes_per_token(model.config.get_text_config(), toy.runner.family.decoder.layers(model), model.dtype)
        assert sum(tensor.nbytes for tensor in cache.tensors.values()) == counted * cache.slots * cache.capacity

    def test_an_answer_that_outgrows_the_cache(self, qwen):
        sampling = Sampling(GenerationSettings(max_new_tokens=140), 0, with_log_probs=True)
        requests = [Request(qwen.prompts[0], sampling)]
        (answer,) = qwen.answers(requests, at_once=1)
        assert len(qwen.prompts[0]) < 128 < len(qwen.prompts[0]) + len(answer.token_ids)
        qwen.assert_stock_answers(stock.load(qwen.name), requests, [answer])

    def test_an_interrupted_answer_leaves_nothing_behind(self, qwen):
        def interrupt(*_):
            raise KeyboardInterrupt

        requests, slots, media = greedy(qwen.prompts[1:2]), Slots(1), HeldMedia(qwen.pixels)
        last_layer = qwen.runner.model.blocks()[-1]
        with last_layer.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            qwen.runner.generate(requests, media, slots)
        assert qwen.runner.generate(requests, media, slots) == qwen.answers(requests, at_once=1)

    @pytest.mark.parametrize("name", tiers(quick=["qwen2_5_vl"], full=["qwen3_5", "gemma3", "llama4"]))
    def test_a_later_call_continues_what_the_slots_hold(self, name, tmp_path):
        first = rows.single_image_rows()[0]
        later = first | {"messages": first["messages"] + chat("And now?", "Now.")["messages"]}
        toy, slots = Toy(name, [first, later, first], tmp_path), Slots(1)
        requests, media = greedy(toy.prompts), HeldMedia(toy.pixels)
        with Work() as work:
            answers = [toy.runner.generate([request], media, slots)[0] for request in requests]
        toy.assert_stock_answers(stock.load(name), requests, answers)
        assert sum(work.tokens) < len(toy.prompts[1]) + 50
        assert work.encoded == 1


def test_a_chat_reads_only_what_is_new(checkpoint):
    talk, picture = seetune.Chat(model_name_or_path=checkpoint("qwen2_5_vl"), max_new_tokens=1), rows.picture(140, 100)
    with Work() as work:
        talk.ask("What is this? " * 20, image=picture)
        talk.ask("Sure?")
        talk.ask("And this one?", image=picture)
    first, *later = work.tokens
    assert first > 280 > 4 * max(later)
    assert work.encoded == 1


class TestEval:
    @pytest.mark.parametrize(
        ("parts", "loads", "encodings"),
        tiers(
            quick=[(("frozen", "frozen", "lora"), 1, 1), (("lora", "frozen", "lora"), 1, 2)],
            full=[(("frozen", "lora", "lora"), 1, 1), (("frozen", "full", "lora"), 2, 1), (("full",) * 3, 2, 2)],
        ),
    )
    def test_nothing_is_loaded_or_encoded_twice(self, job, parts, loads, encodings):
        data = rows.mixed("qwen2_5_vl")
        settings = job(rows=data, **runs.with_lora(), **modes(*parts), max_new_tokens=5, per_device_eval_batch_size=2)
        trained = seetune.train(settings, eval_dataset=settings["dataset"])
        loaded = []
        with Work() as work, once_loaded(loaded.append):
            result = seetune.eval(trained.output_dir)
        pictures = {path for row in data for path in row.get("images", ())}
        stretched = len(pictures)  # the shuffled control shows each at the size of another
        assert (len(loaded), work.encoded) == (loads, encodings * len(pictures) + stretched)

        keys = ("model_name_or_path", "max_new_tokens")
        base = seetune.eval({key: settings[key] for key in keys}, eval_dataset=settings["dataset"])
        tuned = seetune.eval(trained.output_dir, base=False, feature_cache_size=0)
        assert result.answers == tuned.answers
        assert by_row(result.base_answers) == by_row(base.answers) != by_row(tuned.answers)
        assert result.base == pytest.approx(base.tuned, rel=1e-5)
        assert result.tuned["loss"] == pytest.approx(trained.metrics["eval_loss"], rel=1e-5)

    @pytest.mark.parametrize(
        ("parts", "options", "written"),
        tiers(
            quick=[
                (("lora", "frozen", "lora"), {}, 0),
                (("frozen", "frozen", "lora"), {}, 3),
                (("frozen", "frozen", "lora"), {"num_beams": 2, "base": False}, 0),
            ],
            full=[(("full",) * 3, {}, 0), (("frozen", "full", "full"), {}, 3)],
        ),
    )
    def test_only_features_that_will_be_read_are_written(self, job, parts, options, written, tmp_path):
        pictures = [str(toys.noise(tmp_path / f"{side}.png", side, side)) for side in (56, 84, 112)]
        data = [chat("<image>What?", "This.", images=[picture]) for picture in pictures]
        settings = job(rows=data, **runs.with_lora(), **modes(*parts), max_new_tokens=1)
        output, files = seetune.train(settings).output_dir, set()
        before = set(cache_place("features").glob("*/*"))
        with register_module_forward_pre_hook(lambda *_: files.update(cache_place("features").glob("*/*"))):
            seetune.eval(output, eval_dataset=settings["dataset"], **options)
        assert len(files - before) == written

    @pytest.mark.parametrize("name", tiers(quick=["qwen3_5"], full=["gemma3", "llama4", "lfm2_vl", "bamba_text"]))
    def test_the_pass_that_reads_a_prompt_also_gives_its_loss(self, name, tmp_path):
        data = rows.mixed(name)
        given = {"model_name_or_path": folder_of(name), "eval_dataset": toys.write_rows(tmp_path / "r.jsonl", data)}
        given |= {"max_new_tokens": 6, "per_device_eval_batch_size": 3, "use_cpu": True}
        result = seetune.eval(given)
        assert result.tuned["loss"] == pytest.approx(stock.toy_gradient(name, data)[0], rel=1e-5)
        assert result.answers == seetune.eval(given, loss=False).answers

    def test_a_broken_picture_is_skipped_in_every_round(self, tmp_path):
        """With one slot, the first row about it ends a round, and the others find its blank pixels in that slot."""
        picture = toys.noise(tmp_path / "broken.png", 112, 112)
        picture.write_bytes(picture.read_bytes()[: picture.stat().st_size // 2])
        sound = [chat(f"{'long text ' * 20}{number}", "A") for number in range(ANSWERS_PER_SLOT - 1)]
        data = sound + [chat(f"<image>Q{number}", "A", images=[str(picture)]) for number in range(4)]
        given = untuned("qwen2_vl", data, tmp_path) | {"on_bad_row": "skip", "max_bad_share": 0.9}
        result = seetune.eval(given, per_device_eval_batch_size=1)
        assert list(by_row(result.answers)) == list(range(1, len(sound) + 1))
        assert result.tuned["loss"] == pytest.approx(stock.toy_gradient("qwen2_vl", sound)[0], rel=1e-5)

    @pytest.mark.parametrize(("loss", "largest"), [(True, (1, 1152)), (False, (8, 128))])
    def test_a_long_label_is_not_given_room_in_every_slot(self, loss, largest, tmp_path):
        data = [*(chat(f"Q{number}", "A") for number in range(7)), chat("Q", "a" * 1024)]
        caches = []
        with before_pass(lambda _, batch: caches.append(batch.segments.cache.cache)):
            seetune.eval(untuned("qwen2_vl", data, tmp_path), loss=loss, cutoff_len=256, per_device_eval_batch_size=8)
        assert {(cache.slots, cache.capacity) for cache in caches} == {largest}


@pytest.mark.parametrize(
    ("name", "engine"),
    tiers(
        quick=[("qwen3_vl", "fsdp3")],
        full=[
            *(("qwen3_5", engine) for engine in ("fsdp3", "deepspeed3")),
            ("llama4", "deepspeed3"),
            ("gemma3", "fsdp2"),
            ("llama32_vision", "fsdp3"),
        ],
    ),
)
def test_sharded_ranks_with_uneven_work(job, name, engine, tmp_path):
    """A fifth of the tokens end an answer. One rank has more rows, and the ranks meet pictures at different times."""
    model = shutil.copytree(folder_of(name), tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 256, 5))}))
    own = {"model_name_or_path": str(model), "max_new_tokens": 12, "per_device_eval_batch_size": 2, "temperature": 1}
    settings = job(rows=rows_of(name)[-7:], **own, **runs.with_lora(), **ENGINES[engine], memory_budget=4096)
    train_on(2)(settings | {"eval_dataset": settings["dataset"], "do_predict": True})
    alone = by_row(seetune.eval(settings["output_dir"], base=False).answers)
    assert predicted(settings["output_dir"]) == alone
    assert len(set(map(len, alone.values()))) > 2


@pytest.mark.parametrize(
    ("engine", "beams"), tiers(quick=[("fsdp2", 1)], full=[("fsdp3", 1), ("fsdp3", 2), ("deepspeed3", 1)])
)
def test_sharded_ranks_predict_with_the_best_weights(job, engine, beams):
    """The highest loss counts as the best, so those are not the weights that the last evaluation has gathered."""
    own = {"max_steps": 3, "learning_rate": 2e-2, "lr_scheduler_type": "constant", "max_new_tokens": 5}
    own |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "num_beams": beams}
    settings = job("qwen2_vl", rows.mixed("qwen2_vl")[:4], **ALL_FULL, **ENGINES[engine], **own)
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss", "greater_is_better": True}
    train_on(2)(settings | {"eval_dataset": settings["dataset"], "do_predict": True})
    output = settings["output_dir"]
    assert not json_of(output, "trainer_state.json")["best_model_checkpoint"].endswith("checkpoint-3")
    assert predicted(output) == by_row(seetune.eval(output, base=False).answers)


def nan_answers_on_rank_1(rank):
    def spoil(_, batch, prediction):
        if rank == 1 and batch.answering is not None:
            prediction.logits.fill_(torch.nan)

    return after_pass(spoil)


@pytest.mark.parametrize("engine", tiers(quick=["fsdp3"], full=["ddp"]))
def test_nan_scores_on_one_rank_stop_all_of_them(job, engine):
    settings = job(rows=rows.text_rows(), **ENGINES[engine], max_steps=1, max_new_tokens=4, temperature=1)
    running = start(settings | {"eval_dataset": settings["dataset"], "do_predict": True}, 2, nan_answers_on_rank_1)
    assert running.finish() == [seetune.NonFiniteError.exit_code] * 2
    assert "On rank 1: The model's scores are NaN or infinite for " in running.output
