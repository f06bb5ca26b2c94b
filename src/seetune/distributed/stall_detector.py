"""All deadlines of a run. The time is handed in, so there is no clock, thread or network here."""

from seetune.distributed.heartbeats import Beat, Failure

SLOW_FACTOR = 10
SLOW_AT_LEAST = 120.0
START_GRACE = 10.0
"""Loading a large library holds the interpreter lock, and so the beats, for seconds."""
STORE_PATIENCE = 3.0
"""Seconds to wait for the store once the run has failed, and for a store that refuses connections."""
RANKS_DESCRIBED = 4


class StallDetector:
    """A record of when each rank last lived and progressed, which tells whether the run has stalled."""

    def __init__(self, count: int, timeout: float) -> None:
        self._count, self._timeout = count, timeout
        self._beats: dict[int, Beat] = {}
        self._heard: dict[int, float] = {}
        self._progressed = 0.0

    def hear(self, beats: dict[int, Beat], now: float) -> None:
        for rank, beat in beats.items():
            before = self._beats.get(rank)
            if before is None or before.pulse != beat.pulse:
                self._heard[rank] = now
            if before is None or before.progress != beat.progress:
                self._progressed = now
        self._beats = beats

    def failure(self, now: float) -> Failure | None:
        """Returns the failure if a rank has not joined or is silent, or if no rank progresses."""
        if missing := [rank for rank in range(self._count) if rank not in self._beats]:
            if now < self._timeout + START_GRACE:
                return None
            return Failure(
                f"{_named(missing)} never joined in {now:.0f} s. Start seetune on every node, with the same NNODES, "
                "NPROC_PER_NODE, MASTER_ADDR and MASTER_PORT and its own NODE_RANK, or raise stall_timeout."
            )
        if silent := self.silent(now, self._timeout):
            return silent
        # A stuck rank holds all others at their next collective, so the run has stalled only if nobody progresses.
        slow = any(beat.slow for beat in self._beats.values())
        idle = now - self._progressed
        if idle < (max(self._timeout * SLOW_FACTOR, SLOW_AT_LEAST) if slow else self._timeout):
            return None
        return self.silent(now, self._timeout / 2) or self._stalled(idle)

    def silent(self, now: float, limit: float, grace: float = START_GRACE) -> Failure | None:
        """Blames the ranks without a beat for `limit` seconds. One in a slow phase has `grace` seconds more."""
        allowed = {rank: limit + grace if beat.slow else limit for rank, beat in self._beats.items()}
        ranks = [rank for rank in allowed if now - self._heard[rank] > allowed[rank]]
        if not ranks:
            return None
        seconds = now - max(self._heard[rank] for rank in ranks)
        return self._blame(ranks, f"has been silent for {seconds:.0f} s: it was stopped, killed or cut off")

    def unreachable(self, host: str, unanswered: float, refused: bool) -> Failure | None:
        """Blames rank 0 if the store on its node has not answered for too many seconds."""
        patience = STORE_PATIENCE if refused else max(self._timeout, STORE_PATIENCE)
        if unanswered <= patience:
            return None
        trouble = f"cannot be reached from here: its node, which holds the run's store at {host}, is gone or cut off"
        return self._blame([0], trouble) if 0 in self._beats else Failure(f"rank 0 {trouble}.")

    def _stalled(self, idle: float) -> Failure:
        busy = {rank: beat for rank, beat in self._beats.items() if not beat.waiting} or self._beats
        hindmost = min(beat.position for beat in busy.values())
        ranks = [rank for rank, beat in busy.items() if beat.position == hindmost]
        failure = self._blame(ranks, f"has made no progress for {idle:.0f} s (stall_timeout)")
        if len(ranks) == self._count > 1:
            return Failure(f"{failure.message}\nAll ranks are stuck at once.")
        return failure

    def _blame(self, ranks: list[int], trouble: str) -> Failure:
        lines = [self._beats[rank].describe(rank, trouble) for rank in ranks[:RANKS_DESCRIBED]]
        if others := ranks[RANKS_DESCRIBED:]:
            lines.append(f"The same holds for {_named(others)}.")
        return Failure("\n".join(lines))


def _named(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)
