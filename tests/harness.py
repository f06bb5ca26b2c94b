"""Running seetune in tests, and comparing what it saved with the reference trainer."""

import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import pytest
import reference
import shared
import torch
from ranks import NEW_ADAPTER, forked
from safetensors.torch import load_file
from watching import keeping_new_adapter

import seetune
from seetune.cli.main import main

ROOT = Path(__file__).parents[1]
PARTS = ("vision", "projector", "language")
STEP_ROWS = 4
RATES = {"vision": 0.05, "projector": 0.1, "language": 0.2}
PLAIN_SGD = {
    "optim": "sgd",
    "learning_rate": RATES["language"],
    "vision_learning_rate": RATES["vision"],
    "projector_learning_rate": RATES["projector"],
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "disable_shuffling": True,
}


def modes(vision, projector, language):
    return {"train_vision": vision, "train_projector": projector, "train_language": language}


ALL_FULL = modes("full", "full", "full")


def _run_main(arguments, environment, cwd, streams):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), number)
    sys.stdin, sys.argv = os.fdopen(0), ["seetune", *arguments]
    main()


def command(*arguments, env=None, cwd=".", input=""):
    """The program, in a process of its own. That is forked from one that has made the imports already."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        for path, text in zip(streams, (input, "", ""), strict=True):
            path.write_text(text)
        place = dict(env or os.environ), Path(cwd).resolve()
        process = forked(_run_main, list(map(str, arguments)), *place, streams)
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in streams[1:]))


def flags(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def learned(row):
    return [text for text, is_learned in row.spans if is_learned]


def problems_of(settings, **options):
    return [(problem.row, problem.severity, problem.kind) for problem in seetune.check(settings, **options).problems]


def log_of(folder):
    return [json.loads(line) for line in Path(folder, "trainer_log.jsonl").read_text().splitlines()]


def json_of(folder, name):
    return json.loads(Path(folder, name).read_text())


def saved(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def stored_tensors(folder):
    files = [*Path(folder).glob("*.safetensors"), *Path(folder).glob("*.bin")]
    return {n: t for file in files for n, t in (torch.load if file.suffix == ".bin" else load_file)(file).items()}


def assert_identical(one, other):
    one, other = saved(one), saved(other)
    assert one.keys() == other.keys()
    assert [name for name in one if not torch.equal(one[name], other[name])] == []


def assert_same_update(start, got, wanted, tolerance=1e-5):
    """Relative L2 error of the update: over all tensors, over each part's, and for any one."""
    assert got.keys() == wanted.keys()
    updates = {name: (wanted[name] - start[name]).double().norm() for name in wanted}
    errors = {name: (got[name] - wanted[name]).double().norm() for name in wanted}

    def joined(norms, names):
        return math.hypot(*(norms[name] for name in names))

    total = joined(updates, wanted)
    assert total > 0
    assert joined(errors, wanted) < tolerance * total, f"relative error {joined(errors, wanted) / total:.1e}"
    # A key's bias cannot change attention, so its true gradient is zero and all of it is rounding.
    meaningful = [name for name in wanted if updates[name] > 1e-5 * total]
    # A tiny update may round one stored value the other way.
    errors = {name: max(errors[name] - torch.finfo().eps * wanted[name].abs().max(), 0) for name in meaningful}
    # The vision encoder and the projector are a few hundredths of the whole, which half precision's bound would hide.
    # One wrong part drags the others along, so all that are off are named.
    off = []
    for part in sorted({reference.part_of(name) for name in meaningful}):
        own = [name for name in meaningful if reference.part_of(name) == part]
        error = joined(errors, own) / joined(updates, own)
        if not error < max(tolerance, 1e-3):
            off.append(f"{error:.1e} in the {part} part")
    assert not off, f"relative error {', '.join(off)}"
    worst = max(meaningful, key=lambda name: errors[name] / updates[name])
    bound = min(100 * tolerance, 0.9)  # a tensor that did not train at all has an error of 1
    assert errors[worst] < bound * updates[worst], f"{worst}: {errors[worst]:.1e} of {updates[worst]:.1e}"


def parameters(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def loss_on(model, base, rows):
    with torch.no_grad():
        return reference.step_loss(model, processor_of(base), rows).item()


@cache
def _shared_processor(base):
    return reference.remembering(reference.processor_of(base))


def processor_of(base):
    """No test may change it."""
    return _shared_processor(str(base)) if shared.holds(base) else reference.processor_of(base)


def _as_it_started(model, new_adapter, tied):
    """Sets a trained adapter back: its LoRA weights to those that the run drew, and its whole modules to the base's."""
    drawn, own = torch.load(new_adapter), dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in own.items():
        if ".modules_to_save.default" in name:
            parameter.data.copy_(own[name.replace(".modules_to_save.default", ".original_module")])
        elif "lora_" in name:
            parameter.data.copy_(drawn.pop(name.removeprefix("base_model.model.")))
            assert "lora_B" not in name or not parameter.any()
    assert not drawn
    if tied:
        model.lm_head.modules_to_save.default.weight = model.get_input_embeddings().modules_to_save.default.weight


def _train_reference_once(model, base, steps, average, max_norm):
    """As `reference.train`, but with the result of an earlier test that had the same weights and rows."""
    processor, loss_of = processor_of(base), partial(reference.step_loss, average=average)
    rows = [row for step in steps for row in step]
    if not shared.holds(base) or any(row.get("videos") for row in rows):
        return reference.train(model, processor, steps, RATES, loss_of, max_norm)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    pictures = [[Path(path).read_bytes() for path in row.get("images", [])] for row in rows]
    texts = [[row["messages"] for row in step] for step in steps]
    first_loss = loss_on(model, base, rows[:1])  # a test may have changed the stock code
    scales = [getattr(module, "scaling", None) for module in model.modules()]  # a new adapter's is not in the loss
    inputs = [str(base), list(trained), scales, texts, pictures, average, max_norm, first_loss]
    key = hashlib.sha256(repr(inputs).encode())
    for parameter in trained.values():
        key.update(parameter.detach().numpy().tobytes())

    def train(folder):
        history = reference.train(model, processor, steps, RATES, loss_of, max_norm)
        torch.save((history, {name: parameter.data for name, parameter in trained.items()}), folder / "result")

    history, weights = torch.load(shared.made_once(key.hexdigest(), train) / "result")
    for name, parameter in trained.items():
        parameter.data = weights[name]
    return history


def start_and_result(settings, run, load=reference.load):
    """Trains with `run`. Returns the stock model as that started, ready to train, and the parameters that it saved."""
    base, output = settings["model_name_or_path"], Path(settings["output_dir"])
    chosen = {part: settings[f"train_{part}"] for part in PARTS}
    if "lora" in chosen.values():
        new_adapter = output.with_name("new_adapter.pt")
        with keeping_new_adapter(new_adapter), patch.dict(os.environ, {NEW_ADAPTER: str(new_adapter)}):
            run(settings)
        model = load(base, output)
        got = parameters(model)
        _as_it_started(model, new_adapter, tied=model.config.tie_word_embeddings and chosen["language"] == "full")
    else:
        run(settings)
        model, got = reference.load(base), parameters(reference.load(output))
        for name, parameter in model.named_parameters():
            parameter.requires_grad = chosen[reference.part_of(name)] == "full"
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert {reference.part_of(name) for name in trained} == {part for part in PARTS if chosen[part] != "frozen"}
    return model, got


def assert_same_result(start, got, model, tolerance=1e-5):
    """`model` is the reference after its training."""
    wanted, trained = parameters(model), {name for name, one in model.named_parameters() if one.requires_grad}
    assert [name for name in start.keys() - trained if not torch.equal(got[name], start[name])] == []
    assert_same_update(
        start, {name: got[name] for name in trained}, {name: wanted[name] for name in trained}, tolerance
    )


def assert_matches_reference(
    settings,
    rows,
    run=seetune.train,
    step_rows=STEP_ROWS,
    tolerance=1e-5,
    leave_out=(),
    load=reference.load,
    loss_of=None,
):
    """Trains one epoch with `run`, and demands the reference trainer's losses, gradient norms and weights.

    The steps whose numbers are in `leave_out` are expected to be skipped.
    """
    settings = PLAIN_SGD | {"num_train_epochs": 1, "per_device_train_batch_size": step_rows} | settings
    base, output = settings["model_name_or_path"], Path(settings["output_dir"])
    chosen = {part: settings[f"train_{part}"] for part in PARTS}
    model, got = start_and_result(settings, run, load)
    rows = [row for row in rows if row.get("images") or row.get("videos") or chosen["language"] != "frozen"]
    steps = [rows[start : start + step_rows] for start in range(0, len(rows), step_rows)]
    steps = [step for number, step in enumerate(steps, start=1) if number not in leave_out]
    start, processor = parameters(model), processor_of(base)
    average, max_norm = settings.get("loss_average", "token"), settings["max_grad_norm"]
    if loss_of or load is not reference.load:
        loss_of = loss_of or partial(reference.step_loss, average=average)
        history = reference.train(model, processor, steps, RATES, loss_of, max_norm)
    else:
        history = _train_reference_once(model, base, steps, average, max_norm)

    assert_same_result(start, got, model, tolerance)
    lines = [line for line in log_of(output) if "loss" in line and not line.get("skipped")]
    assert [line["loss"] for line in lines] == pytest.approx([loss for loss, _ in history], rel=tolerance)
    assert [line["grad_norm"] for line in lines] == pytest.approx([norm for _, norm in history], rel=10 * tolerance)
    for line in lines:
        by_part = [line[f"grad_norm_{part}"] for part in PARTS if chosen[part] != "frozen"]
        assert math.hypot(*by_part) == pytest.approx(line["grad_norm"], rel=max(10 * tolerance, 1e-4))
    return model, processor
