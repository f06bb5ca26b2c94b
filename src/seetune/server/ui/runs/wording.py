"""States, times and ages as the Runs view words them."""

from urllib.parse import quote

from seetune.reporting.words import _, _n
from seetune.server.ui.runs.standing import State

MINUTE, HOUR, DAY = 60, 3600, 86_400


def badge_of(state: State) -> tuple[str, str]:
    """Returns its word, and its class in frame.css."""
    return {
        "starting": (_("Starting"), "busy"),
        "training": (_("Running"), "busy"),
        "stopping": (_("Stopping"), "warn"),
        "finished": (_("Finished"), "good"),
        "stopped": (_("Stopped"), "warn"),
        "failed": (_("Failed"), "bad"),
        "killed": (_("Killed"), "bad"),
        "refused": (_("Refused"), "bad"),
        "unfinished": (_("Not finished"), ""),
        "unreadable": (_("Unreadable"), "bad"),
    }[state]


def key_of(name: str) -> str:
    """Returns a run's name as a form can send it, also one that is not UTF-8."""
    return quote(name, errors="surrogateescape")


def duration(seconds: float) -> str:
    if seconds < MINUTE:
        return _("{n} s", n=max(round(seconds), 1))
    hours, minutes = divmod(round(seconds / MINUTE), 60)
    return _("{hours} h {minutes} min", hours=f"{hours:,}", minutes=minutes) if hours else _("{n} min", n=minutes)


def ago(seconds: float) -> str:
    if seconds < MINUTE:
        return _("just now")
    if seconds < HOUR:
        return _("{n} min ago", n=int(seconds // MINUTE))
    if seconds < DAY:
        return _("{n} h ago", n=int(seconds // HOUR))
    return _n("{n} day ago", "{n} days ago", int(seconds // DAY))
