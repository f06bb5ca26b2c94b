"""Checkpoints and the final model. Each is put together in a hidden folder, and gets its name only when whole."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from seetune.config.model_record import ModelRecord
from seetune.config.schema import OutputSettings
from seetune.core import files
from seetune.core.errors import ConfigError, NonFiniteError
from seetune.core.events import Working
from seetune.core.manifest import damage, read_manifest, remove_listed_files
from seetune.core.output import OutputFolder
from seetune.data.batching.plan import Plan
from seetune.data.known_rows import KnownRows
from seetune.model.loading import TrainableModel
from seetune.training.checkpoints.folder import STATE_FOLDER, Checkpoint, checkpoint_id, checkpoints_on
from seetune.training.checkpoints.state import StateStore
from seetune.training.progress import Progress


@dataclass
class Saver:
    output: OutputFolder
    settings: OutputSettings
    tuned: TrainableModel
    store: StateStore
    identity: dict[str, Any]
    record: ModelRecord
    rows: KnownRows
    progress: Progress
    plan: Plan
    resumed: Checkpoint | None

    def __post_init__(self) -> None:
        self._parent = checkpoint_id(self.progress) if self.resumed else None
        self.saved_step = self.progress.step
        """Of the newest checkpoint that can be resumed."""

    def checkpoint_folder(self, step: int) -> Path:
        return self.output.path / f"checkpoint-{step}"

    def checkpoint(self, resumable: bool, rotate: bool = True) -> None:
        step, ranks = self.progress.step, self.store.ranks
        weights = self._weights()
        with self._staging() as staging:
            digests = self.store.save(staging, step) if resumable else {}
            self.store.report(Working("saving", step, slow=True))
            ranks.leader_only(lambda: self._complete_checkpoint(staging, weights, digests))
        self._parent = checkpoint_id(self.progress)
        if resumable:
            self.saved_step = step
        if rotate:
            ranks.leader_only(self._rotate)

    def final(self) -> None:
        """The last weights or, with `load_best_model_at_end`, those of the best checkpoint."""
        from_best = self.settings.load_best_model_at_end and self.progress.best_step is not None
        has_trained = self.resumed is None or self.progress.step > self.resumed.progress.step
        weights = self._weights() if has_trained and not from_best else None
        self.store.report(Working("saving", self.progress.step, slow=True))
        with self._staging() as staging:
            self.store.ranks.leader_only(lambda: self._complete_final(staging, weights, from_best))

    def earlier_checkpoints(self) -> list[Checkpoint]:
        """Those on the way to the present weights, by step. A branch has some in the folder that it came from."""
        homes = [*([self.resumed.folder.parent] if self.resumed else []), self.output.path]
        found = {one.progress.step: one for home in homes for one in checkpoints_on(self.progress.line, home)}
        return [found[step] for step in sorted(found) if step <= self.progress.step]

    def best_checkpoint(self) -> Checkpoint:
        step = self.progress.best_step or 0
        best = next((one for one in self.earlier_checkpoints() if one.progress.step == step), None)
        if best is None or damage(best.folder):
            raise ConfigError(
                f"load_best_model_at_end: the best checkpoint, {self.checkpoint_folder(step)}, is missing or damaged. "
                "Put it there, or run again without that key to save the last weights."
            )
        return best

    def trainer_state(self) -> dict[str, Any]:
        """In transformers' format, for the tools that read it."""
        progress = self.progress
        best = None if progress.best_step is None else self.checkpoint_folder(progress.best_step)
        return {
            "global_step": progress.step,
            "epoch": progress.step / self.plan.steps_per_epoch,
            "max_steps": self.plan.total_steps,
            "num_input_tokens_seen": progress.tokens,
            "best_metric": progress.best_metric,
            "best_global_step": progress.best_step,
            "best_model_checkpoint": str(best)
            if best and (best.exists() or progress.best_step == progress.step)
            else None,
            "log_history": progress.history,
        }

    def _weights(self) -> dict[str, Tensor]:
        """On rank 0 only."""
        engine, ranks, weights = self.store.engine, self.store.ranks, {}
        self.store.report(Working("saving", self.progress.step, slow=True))
        broken = None
        for name in engine.shapes:
            tensor = engine.read(name, "weight")
            broken = broken or (None if tensor.isfinite().all() else name)
            if ranks.rank == 0:
                weights[name] = tensor.cpu()
        if broken := next(filter(None, ranks.gather(broken)), None):
            raise NonFiniteError(
                f"After step {self.progress.step}, {broken} is not finite, so nothing was saved. Lower learning_rate."
            )
        return weights

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        with ExitStack() as on_rank_0:
            self.store.ranks.leader_only(lambda: on_rank_0.enter_context(self.output.staged()))
            yield self.output.staging

    def _write_records(self, staging: Path, step: int) -> None:
        record = self.record.model_copy(update={"run": self.record.run | {"step": step}})
        files.write_json(staging / files.MODEL_FILE, record.model_dump(mode="json"))
        self.rows.write(staging)

    def _complete_checkpoint(self, staging: Path, weights: dict[str, Tensor], digests: dict[Path, str]) -> None:
        folder = self.checkpoint_folder(self.progress.step)
        state = {
            "format_version": files.FORMAT_VERSION,
            "id": checkpoint_id(self.progress),
            "parent": self._parent,
            "saved_at": time.time(),
            "identity": self.identity,
            "pieces": self.store.pieces() if digests else [],
            "progress": asdict(self.progress),
        }
        with files.writing(folder):
            self.tuned.save(staging, weights)
            self._write_records(staging, self.progress.step)
            files.write_json(staging / files.TRAINER_STATE, self.trainer_state())
            files.write_json(staging / files.STATE_FILE, state)
        self.output.commit_as(folder.name, digests)

    def _rotate(self) -> None:
        limit, progress = self.settings.save_total_limit, self.progress
        if limit is None:
            return
        own = checkpoints_on(progress.line, self.output.path)
        spare = [one for one in own if one.progress.step not in (progress.step, progress.best_step)]
        for checkpoint in spare[: max(len(own) - limit, 0)]:
            with files.writing(checkpoint.folder):
                remove_listed_files(checkpoint.folder)

    def _complete_final(self, staging: Path, weights: dict[str, Tensor] | None, from_best: bool) -> None:
        """Without `weights` it is a copy of a checkpoint, with the settings that this was trained with."""
        with files.writing(self.output.path):
            if weights is None:
                source = self.best_checkpoint() if from_best else self.resumed
                assert source is not None
                self._write_records(staging, source.progress.step)  # a checkpoint of format 1 has none of its own
                for name in read_manifest(source.folder).keys() - {files.TRAINER_STATE, files.STATE_FILE}:
                    if not name.startswith(f"{STATE_FOLDER}/"):
                        (staging / name).parent.mkdir(exist_ok=True)
                        shutil.copyfile(source.folder / name, staging / name)
            else:
                self.tuned.save(staging, weights)
                self._write_records(staging, self.progress.step)
        self.output.remove(files.RESULT_RECORDS)
        self.output.commit()
