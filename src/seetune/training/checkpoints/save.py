"""Checkpoints and the final model. Each is put together in a hidden folder, and gets its name only when whole."""

import shutil
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from seetune.config.model_record import ModelRecord
from seetune.config.schema import OutputSettings
from seetune.core import files
from seetune.core.errors import ConfigError, DataError, NonFiniteError, SeetuneError
from seetune.core.events import Note, Working
from seetune.core.manifest import damage, read_manifest, remove_listed_files
from seetune.core.output import OutputFolder
from seetune.core.terminal import say
from seetune.data.batching.plan import Plan
from seetune.data.known_rows import KnownRows
from seetune.distributed.ranks import Ranks
from seetune.distributed.watchdog import is_lost_peer
from seetune.model.loading import TrainableModel
from seetune.training.checkpoints.folder import STATE_FOLDER, Checkpoint, checkpoint_id, checkpoints_on
from seetune.training.checkpoints.state import StateStore
from seetune.training.progress import Progress


@dataclass
class Saver:
    """The writer of a run's checkpoints and of its result. All ranks call it together, except for `rescue`."""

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
        self._saved_step = self.progress.step
        """The step of the newest checkpoint that can be resumed."""

    def checkpoint_folder(self, step: int) -> Path:
        return self.output.path / f"checkpoint-{step}"

    def checkpoint(self, resumable: bool) -> None:
        """Saves the present step, and removes the checkpoints that are beyond `save_total_limit`."""
        self._write_checkpoint(self.store, resumable)
        self.store.ranks.leader_only(self._rotate)

    def rescue(self, error: Exception, replicated: bool) -> None:
        """Saves the last step before the error ends the run. If the state is `replicated`, one rank can do so alone.

        Older checkpoints stay, since the model that is saved here has not been tried.
        """
        progress, store = self.progress, self.store
        if progress.step <= self._saved_step or not progress.updates:
            return
        alone = store.ranks.count > 1 and not (isinstance(error, SeetuneError) and error.on_all_ranks)
        if alone:
            # The others wait in a collective.
            if not replicated or store.ranks.rank not in store.writers or is_lost_peer(error):
                return
            store = replace(store, ranks=Ranks(store.ranks.device), writers=[0])
        traceback.clear_frames(error.__traceback__)  # their tensors may be why memory ran out
        folder = self.checkpoint_folder(progress.step)
        try:
            self._write_checkpoint(store, resumable=True)
        except Exception as second:  # the first error is the one to report
            while alone and self.output.staging.exists():  # another rank is saving, and our leaving would end it
                time.sleep(0.1)
            if not (alone and folder.exists()):
                store.report(Note(f"Step {progress.step} could not be saved: {second}", warning=True))
                return
        saved = f"The run up to step {progress.step} is saved in {folder}."
        if isinstance(error, DataError):
            saved += " To go on from there with other rows or media, set force_resume: true."
        elif isinstance(error, ConfigError):
            saved += " To go on from there with a changed function or setting, set force_resume: true."
        error.add_note(saved)
        if store.ranks.rank == 0:  # a rank that has saved alone has no console
            say(f"note: {saved}", stderr=True)

    def _write_checkpoint(self, store: StateStore, resumable: bool) -> None:
        step = self.progress.step
        weights = self._weights(store)
        with self._staging(store.ranks) as staging:
            digests = store.save(staging, step) if resumable else {}
            store.report(Working("saving", step, slow=True, between_steps=True))
            store.ranks.leader_only(lambda: self._complete_checkpoint(staging, weights, digests))
        self._parent = checkpoint_id(self.progress)
        if resumable:
            self._saved_step = step

    def final(self) -> None:
        """Saves the result: the last weights or, with `load_best_model_at_end`, those of the best checkpoint."""
        from_best = self.settings.load_best_model_at_end and self.progress.best_step is not None
        if from_best:
            best = f"{self.progress.best_by}, {self.progress.best_metric:.4g}"
            self.store.report(Note(f"The result is the model of step {self.progress.best_step}, which has {best}."))
        has_trained = self.resumed is None or self.progress.step > self.resumed.progress.step
        weights = self._weights(self.store) if has_trained and not from_best else None
        self.store.report(Working("saving", self.progress.step, slow=True, between_steps=True))
        with self._staging(self.store.ranks) as staging:
            self.store.ranks.leader_only(lambda: self._complete_final(staging, weights, from_best))

    def earlier_checkpoints(self) -> list[Checkpoint]:
        """Returns those on the way to the present weights, by step. A branch has some in the folder it came from."""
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
        """Returns the run's state in transformers' format, for the tools that read it."""
        progress = self.progress
        best = None if progress.best_step is None else self.checkpoint_folder(progress.best_step)
        if best and not best.exists() and progress.best_step != progress.step:
            best = None
        return {
            "global_step": progress.step,
            "epoch": progress.step / self.plan.steps_per_epoch,
            "max_steps": self.plan.total_steps,
            "num_input_tokens_seen": progress.tokens,
            "best_metric": progress.best_metric,
            "best_global_step": progress.best_step,
            "best_model_checkpoint": str(best) if best else None,
            "log_history": progress.history,
        }

    def _weights(self, store: StateStore) -> dict[str, Tensor]:
        """Returns the trained weights on rank 0, and nothing on the others. Refuses weights that are not finite."""
        engine, ranks = store.engine, store.ranks
        weights = {}
        store.report(Working("saving", self.progress.step, slow=True, between_steps=True))
        broken = None
        for name in engine.shapes:
            tensor = engine.read(name, "weight")
            if broken is None and not tensor.isfinite().all():
                broken = name
            if ranks.rank == 0:
                weights[name] = tensor.cpu()
        if broken := next(filter(None, ranks.gather(broken)), None):
            raise NonFiniteError(
                f"After step {self.progress.step}, {broken} is not finite, so nothing was saved. Lower learning_rate."
            )
        return weights

    @contextmanager
    def _staging(self, ranks: Ranks) -> Iterator[Path]:
        with ExitStack() as on_rank_0:
            ranks.leader_only(lambda: on_rank_0.enter_context(self.output.staged()))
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
        """Writes the result. Without `weights` it is a copy of a checkpoint, with that checkpoint's settings."""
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
        self.output.remove((*files.RESULT_RECORDS, files.PLOTS))
        self.output.commit()
