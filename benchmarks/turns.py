"""Trainers that take turns, one optimizer step each, and the comparison of their gradients."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from peers import environment_with

import seetune


class Trainer:
    """A process group that runs only during its turns."""

    def __init__(self, contender, folder, settings):
        self.contender, self.folder, self.seconds = contender, folder, []
        folder.mkdir()
        task = {"tool": contender.tool, "settings": settings | {"output_dir": str(folder / "run")}}
        (folder / "task.json").write_text(json.dumps(task))
        command = [contender.python, Path(__file__).with_name("probe.py"), folder]
        environment = environment_with(folder / "cache")
        environment.setdefault("CUDA_VISIBLE_DEVICES", "0")
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    def turn(self):
        start = time.perf_counter()
        os.killpg(self.process.pid, signal.SIGCONT)
        if not os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1]):
            raise RuntimeError(f"{self.contender.name} ended early:\n{(self.folder / 'log').read_text()[-3000:]}")
        self.seconds.append(time.perf_counter() - start)

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def gradients(self):
        return torch.load(self.folder / "gradients.pt")


@contextmanager
def started(contender, folder):
    """It has made step 1."""
    settings = contender.settings
    if contender.flags == "lean":
        settings = settings | {"memory_budget": 1.01 * seetune.estimate(settings).least_bytes / 2**30}
    trainer = Trainer(contender, folder, settings)
    try:
        trainer.turn()
        trainer.turn()
        yield trainer
    finally:
        trainer.end()


def gradient_error(ours, theirs):
    assert ours.keys() == theirs.keys(), f"other parameters train: {sorted(ours.keys() ^ theirs.keys())[:4]}"
    ours, theirs = (torch.cat([gradients[name] for name in ours]).double() for gradients in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())
