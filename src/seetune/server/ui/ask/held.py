"""The pictures and questions of the last few askings. They stay in memory, and addresses name them by content."""

import hashlib
import threading

MOST_BYTES = 128 * 2**20
MOST_ITEMS = 200


class Held:
    """What was used longest ago makes way."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def put(self, content: bytes) -> str:
        key = hashlib.sha256(content).hexdigest()[:32]
        with self._lock:
            self._contents[key] = self._contents.pop(key, content)
            while len(self._contents) > MOST_ITEMS or sum(map(len, self._contents.values())) > MOST_BYTES:
                del self._contents[next(iter(self._contents))]
        return key

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._contents:
                self._contents[key] = self._contents.pop(key)
            return self._contents.get(key)


HELD = Held()
