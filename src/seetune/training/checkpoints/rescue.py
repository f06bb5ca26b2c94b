"""The last sound step, saved before an error ends the run."""

import copy
import time
import traceback
from dataclasses import replace

from seetune.core.errors import DataError, SeetuneError
from seetune.core.events import Note
from seetune.core.terminal import say
from seetune.distributed.ranks import Ranks
from seetune.distributed.watchdog import is_lost_peer
from seetune.training.checkpoints.save import Saver


def save_before_ending(error: Exception, saver: Saver, replicated: bool) -> None:
    """If the state is `replicated`, each rank holds all of it.

    Older checkpoints stay, since the model that is saved here has not been tried.
    """
    progress, store = saver.progress, saver.store
    if progress.step <= saver.saved_step or not progress.updates:
        return
    alone = store.ranks.count > 1 and not (isinstance(error, SeetuneError) and error.on_all_ranks)
    if alone:
        # The others wait in a collective.
        if not replicated or store.ranks.rank not in store.writers or is_lost_peer(error):
            return
        saver = copy.copy(saver)
        saver.store = replace(store, ranks=Ranks(store.ranks.device), writers=[0])
    traceback.clear_frames(error.__traceback__)  # their tensors may be why memory ran out
    folder = saver.checkpoint_folder(progress.step)
    try:
        saver.checkpoint(resumable=True, rotate=False)
    except Exception as second:  # the first error is the one to report
        while alone and saver.output.staging.exists():  # another rank is saving, and our leaving would end it
            time.sleep(0.1)
        if not (alone and folder.exists()):
            store.report(Note(f"Step {progress.step} could not be saved: {second}", warning=True))
            return
    saved = f"The run up to step {progress.step} is saved in {folder}."
    if isinstance(error, DataError):
        saved += " To go on from there with other rows or media, set force_resume: true."
    error.add_note(saved)
    if saver.store.ranks.rank == 0:  # a rank that has saved alone has no console
        say(f"note: {saved}", stderr=True)
