"""Guards on speed that have no noise: a step's counted FLOPs, tensor bytes and threads."""

import os
import sys
import threading
from contextlib import ExitStack

import psutil
import pytest
import reference
import torch
import toys
from counting import counting
from factors import tiers
from ranks import train_on
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from toys import chat
from watching import before_pass, loop_runs

import seetune
from seetune.core.batch import Segments
from seetune.model import attention

GB = 2**30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config, processor = toys.qwen_parts("qwen2_5_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS), width=64, layers=6)
    config.text_config.vocab_size, config.vision_config.depth = 2000, 6
    return toys.save_checkpoint(tmp_path_factory.mktemp("deep"), config, processor)


def counted_steps(settings):
    """Each from its first pass to its update."""
    steps, begun = [], []
    with ExitStack() as step:

        def begin(model, _):
            if loop_runs() and model.training and not begun:
                begun.append(step.enter_context(counting()))

        def end(*_):
            if begun:
                step.close()
                steps.append(begun.pop())

        with before_pass(begin), register_optimizer_step_post_hook(end):
            seetune.train(settings, overwrite_output_dir=True)
    return steps


def counted_reference(settings, rows, recompute=False):
    """One row at a time, which is the peers' fastest and leanest way on a CPU."""
    base = settings["model_name_or_path"]
    stock, processor = (
        reference.load(base, settings["output_dir"], attn_implementation="sdpa"),
        reference.processor_of(base),
    )
    if recompute:
        stock.train().gradient_checkpointing_enable({"use_reentrant": False})
    with counting() as found:
        for row in rows:
            reference.step_loss(stock, processor, [row]).backward()
    return found


@pytest.mark.parametrize(("questions", "cold", "warm"), tiers(quick=[(4, 0.284, 0.260)], full=[(1, 0.723, 0.624)]))
def test_flops(job, model, tmp_path, questions, cold, warm):
    images = [str(toys.noise(tmp_path / f"{number}.png", 336, 336)) for number in range(4 // questions)]
    rows = [chat(f"<image>{n}?", "An answer.", images=[image]) for image in images for n in range(questions)]
    settings = job(rows=rows, model_name_or_path=model, num_train_epochs=2)
    steps = counted_steps(settings)
    plain = counted_reference(settings, rows)["flops"]
    assert [step["flops"] / plain for step in steps] == pytest.approx([cold, warm], rel=0.03)


@pytest.mark.full
def test_the_leanest_plan_takes_half_of_the_leanest_plain_one(job, model, mixed_rows):
    settings = job(model_name_or_path=model, max_steps=1, per_device_train_batch_size=len(mixed_rows))
    (step,) = counted_steps(settings | {"memory_budget": 1.05 * seetune.estimate(settings).least_bytes / GB})
    assert step["peak"] / counted_reference(settings, mixed_rows, recompute=True)["peak"] < 0.5


def counting_native_threads(_rank):
    """Prints how many threads, other than Python's, the process has gained since its own OpenMP team started."""

    def native():
        return psutil.Process().num_threads() - threading.active_count()

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(16)
    torch.ones(2**22).mul_(2)
    before = native()
    before_pass(lambda *_: print(f"gained {native() - before}", file=sys.stderr))


def test_loading_starts_no_openmp_team(job, tmp_path):
    """Beside a second team, even an idle one, each small operation of a step takes two or three times as long."""
    rows = [chat("<image>Q", "A", images=[str(toys.noise(tmp_path / f"{n}.png", 448, 448))]) for n in range(4)]
    said = train_on(0, counting_native_threads)(job(rows=rows, per_device_train_batch_size=2, num_train_epochs=1))
    gained = [int(line.split()[1]) for line in said.splitlines() if line.startswith("gained")]
    assert max(gained) < 15  # a team is 15 more, and Arrow and the allocator have a few of their own


def test_every_query_head_is_a_task_for_the_cpus_kernel_and_the_keys_are_not_copied():
    """Its backward pass gives each key head one thread, which leaves cores idle on a model with one or two."""
    query, key, value = (torch.randn(40, heads, 8) for heads in (8, 1, 1))
    keys = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            keys.extend(arguments[1:2] * ("attention" in str(operation)))
            return operation(*arguments, **options or {})

    with Watching():
        attention.sdpa(query, key, value, Segments.of([40]), True, 1.0, 0.0)
    assert [(given.shape[:2].numel(), given.data_ptr()) for given in keys] == [(8, key.data_ptr())]
