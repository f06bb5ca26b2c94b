"""Toy teachers, and distillation's loss from the stock models' full logits, as TRL's documentation defines it."""

import json
import zlib
from functools import partial
from pathlib import Path

import reference
import shared
import torch
import toys
from watching import before_pass, loop_runs


def divergence(logits, teacher_logits, beta, temperature=1):
    shared_rows = min(logits.shape[-1], teacher_logits.shape[-1])
    student, teacher = ((one[..., :shared_rows] / temperature).log_softmax(-1) for one in (logits, teacher_logits))

    def kl(one, other):
        return (one.exp() * (one - other)).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = (beta * teacher.exp() + (1 - beta) * student.exp()).log()
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def qwen_teacher(family="qwen2_5_vl", spare_rows=30, template=toys.QWEN_TEMPLATE, tokens=(), **of_images):
    """Twice as wide as the toy student, which has 10 spare rows, and a layer deeper."""

    def make(folder):
        tokenizer = toys.byte_tokenizer([*toys.QWEN_SPECIALS, *tokens])
        config, processor = toys.qwen_parts(family, tokenizer, template, width=64, layers=3)
        config.text_config.vocab_size = len(tokenizer) + spare_rows
        vars(processor.image_processor).update(of_images)
        toys.save_checkpoint(folder, config, processor)

    name = zlib.crc32(repr((family, spare_rows, template, tokens, of_images)).encode())
    return str(shared.made_once(f"teacher-{name}", make))


def noting_samples(folder, rank=0, evaluations=False):
    """Writes down the sampled tokens that each pass learns or evaluates, in the order of the passes."""

    def note(model, batch):
        # An evaluation of a run that only samples has no drawing in its batches.
        is_sampled = batch.drawing if model.training else evaluations and not batch.drawing
        if is_sampled and batch.teaching and loop_runs():
            with Path(folder, f"samples-{rank}.jsonl").open("a") as file:
                for number, origin in enumerate(batch.rows):
                    print(
                        json.dumps([model.training, origin.row, batch.targets[batch.target_rows == number].tolist()]),
                        file=file,
                    )

    return before_pass(note)


def samples_in(folder, training=True):
    """The last that each row had, by its number in the file."""
    lines = [
        json.loads(line) for file in Path(folder).glob("samples-*.jsonl") for line in file.read_text().splitlines()
    ]
    return {row: tokens for trains, row, tokens in lines if trains == training}


def _with_sample(inputs, labels, tokens):
    start, whole = int((labels[0] == -100).nonzero()[-1]) + 1, labels.shape
    added = {"input_ids": torch.tensor([tokens]), "attention_mask": torch.ones(1, len(tokens), dtype=torch.long)}
    for name, value in inputs.items():
        if value.shape == whole:
            inputs[name] = torch.cat([value[:, :start], added.get(name, 0 * added["input_ids"])], 1)
    return inputs, torch.cat([torch.full((1, start), -100), added["input_ids"]], 1)


def plain_loss(settings, all_rows, samples=dict, adapter=None):
    """Returns the loss of a step. `samples()` has the tokens that take the place of a row's last answer."""
    folder = settings["teacher_model"]
    teacher, teachers_processor = reference.load(folder, adapter), reference.processor_of(folder)
    compared = partial(divergence, beta=settings.get("distill_beta", 1), temperature=settings.get("temperature", 1))

    def logits_of(model, processor, row, tokens):
        inputs, labels = reference.encode(processor, row)
        if tokens:
            inputs, labels = _with_sample(inputs, labels, tokens)
        learned = labels[0, 1:] != -100
        return model(**inputs, use_cache=False).logits[0, :-1][learned], labels[0, 1:][learned]

    def loss(model, processor, rows):
        terms = []
        for row in rows:
            tokens = samples().get(all_rows.index(row) + 1)
            logits, targets = logits_of(model, processor, row, tokens)
            with torch.no_grad():
                wanted, _ = logits_of(teacher, teachers_processor, row, tokens)
            alpha = 0 if tokens else settings.get("sft_alpha", 0)
            terms.append(
                compared(logits, wanted) + alpha * torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            )
        by_row = settings.get("loss_average") == "sample"
        return (torch.stack([one.mean() for one in terms]) if by_row else torch.cat(terms)).mean()

    return loss
