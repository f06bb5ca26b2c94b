"""What a new stage can rely on: its extras, the mean log-probabilities, and that its measures are reported."""

from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
from factors import in_turn, tiers
from harness import ALL_FULL, assert_matches_reference, log_of, modes
from ranks import ENGINES, train_on
from reading import corpus_of
from toys import chat

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.families import load_family
from seetune.model.head import predict
from seetune.training.stages import REGISTRY
from seetune.training.stages.sft import Supervised


class SmoothedByToken(Supervised):
    """Label smoothing whose share depends on the target, so that an extra in the wrong place changes the loss."""

    needs_mean_log_probs = True
    measure_names = ("tokens",)

    def example(self, corpus, example_id):
        example = corpus.example(example_id)
        (sequence,) = example.sequences
        shares = (sequence.input_ids[sequence.learned] % 5 / 10).astype(np.float32)
        extras = {"share": shares, "tokens": np.float32(len(sequence))}
        return replace(example, sequences=(replace(sequence, extras=extras),))

    def target_losses(self, prediction, batch):
        return -torch.lerp(prediction.log_probs, prediction.mean_log_probs, batch.extras["share"])

    def loss(self, prediction, batch):
        return super().loss(prediction, batch)[0], {"tokens": batch.extras["tokens"]}


def register(_rank):
    REGISTRY["sft"] = SmoothedByToken


def loss_from_full_logits(model, processor, rows):
    losses = []
    for row in rows:
        inputs, labels = reference.encode(processor, row)
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        for place in (labels[0, 1:] != -100).nonzero()[:, 0]:
            target = labels[0, place + 1]
            losses.append(
                torch.nn.functional.cross_entropy(logits[place], target, label_smoothing=int(target) % 5 / 10)
            )
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("engine", "head"),
    tiers(
        quick=[("alone", "trains"), ("deepspeed3", "trains")],
        full=in_turn(
            ("ddp", "fsdp3", "deepspeed2", "deepspeed3", "fsdp2"), ("trains", "trains", "frozen", "frozen", "frozen")
        ),
    ),
)
def test_a_new_stage_is_exact(job, mixed_rows, monkeypatch, engine, head):
    rows = mixed_rows[:7]  # on two ranks, the last step has filler
    settings = job(rows=rows, **(ALL_FULL if head == "trains" else modes("frozen", "full", "lora")))
    monkeypatch.setitem(REGISTRY, "sft", SmoothedByToken)
    run = seetune.train
    if engine != "alone":
        settings |= ENGINES[engine] | {"per_device_train_batch_size": 2, "pack_tokens": 1}
        run = train_on(2, register)
    assert_matches_reference(settings, rows, run, loss_of=loss_from_full_logits)


def test_a_new_stage_is_evaluated_and_reported(job, mixed_rows, monkeypatch, capsys):
    rows = mixed_rows[:3]
    settings = job(rows=rows, max_steps=2, per_device_train_batch_size=3, plot_loss=True)
    monkeypatch.setitem(REGISTRY, "sft", SmoothedByToken)
    result = seetune.train(settings, eval_dataset=settings["dataset"])
    base, output = settings["model_name_or_path"], result.output_dir
    wanted = loss_from_full_logits(reference.load(base, output), reference.processor_of(base), rows).item()
    assert result.metrics["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    tokens = np.mean([len(row.input_ids) for row in seetune.show(settings)])
    assert (log_of(output)[0]["tokens"], result.metrics["eval_tokens"]) == pytest.approx((tokens, tokens))
    assert f"  tokens {tokens:.3f}" in capsys.readouterr().err
    plots = {path.name for path in output.glob("*.png")}
    assert plots == {"training_loss.png", "training_eval_loss.png", "training_tokens.png"}
    page = (output / "report.html").read_text()
    assert ('aria-label="tokens by step"' in page, "throughput by step" in page) == (True, False)
    assert seetune.eval(output, max_new_tokens=1).tuned["loss"] == pytest.approx(wanted, rel=1e-5)


def test_eval_gives_a_new_stage_its_extras(job, mixed_rows, monkeypatch):
    class WeighedByToken(SmoothedByToken):
        needs_mean_log_probs = False

        def target_losses(self, prediction, batch):
            return -prediction.log_probs * batch.extras["share"]

    settings = job(rows=mixed_rows[:3], max_steps=1)
    monkeypatch.setitem(REGISTRY, "sft", WeighedByToken)
    result = seetune.train(settings, eval_dataset=settings["dataset"])
    tuned = seetune.eval(result.output_dir, max_new_tokens=1, base=False).tuned
    assert (tuned["loss"], tuned["tokens"]) == pytest.approx([result.metrics[f"eval_{n}"] for n in ("loss", "tokens")])


@pytest.mark.parametrize("head_trains", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_mean_log_probabilities_are_those_of_full_logits(head_trains, tokens):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(50, 8, requires_grad=head_trains)
    targets, upstreams = torch.randint(50, (tokens,)), tuple(torch.randn(2, tokens))
    inputs = [hidden, weight] if head_trains else [hidden]
    log_softmax = (hidden @ weight.T).log_softmax(-1)
    wanted = log_softmax[range(tokens), targets], log_softmax.mean(-1)
    prediction = predict(hidden, weight, targets, chunk_logits=50 * 5, with_means=True)
    got = prediction.log_probs, prediction.mean_log_probs
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(
        torch.autograd.grad(got, inputs, upstreams), torch.autograd.grad(wanted, inputs, upstreams)
    )
    assert predict(hidden, weight, targets).mean_log_probs is None
    with torch.no_grad():
        torch.testing.assert_close(predict(hidden, weight, targets, 50 * 5, with_means=True).mean_log_probs, wanted[1])
        assert predict(hidden, weight, targets).mean_log_probs is None


def test_a_label_is_whole_where_the_sequence_is_cut(job):
    long = "One two three. " * 30
    settings = job(rows=[chat("Q", long), chat("Q", long, "Q", "B"), chat("Q", "A", "Q", long)], cutoff_len=90)
    family = load_family(resolve(settings)[0], lambda _: None)
    examples = list(map(corpus_of(settings, family).example, range(3)))
    assert max(len(example.sequences[0]) for example in examples) == 90
    labels = [family.tokenizer.decode(example.label).split("<|im_end|>") for example in examples]
    assert [text.strip() for text, _ in labels] == [long.strip(), long.strip(), "A"]
