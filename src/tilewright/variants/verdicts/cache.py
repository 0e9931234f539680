"""One compiler's verdicts on the files of one name, loaded from and saved to the compile cache."""

import json
from collections.abc import Sequence
from itertools import islice

from tilewright.runtime import cache
from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic, Verdict
from tilewright.variants.verdicts.batch import Unit

MAX_KEPT = 100_000


class DiagnosticCache:
    def __init__(self, key: Sequence[object], is_persistent: bool) -> None:
        self.is_persistent = is_persistent
        """False if the compiler may have read a file that is not known here, so no edit of it would show."""
        self._key = key
        kept = json.loads(cache.recall(key) or "{}") if is_persistent else {}
        self._kept = {
            name: tuple(Diagnostic(*fields) for fields in verdict) for name, verdict in kept.items()
        }
        self._fresh: dict[str, Verdict] = {}

    @property
    def has_transient_failures(self) -> bool:
        """Whether a compilation crashed or hung. That might not happen again, so it is never saved."""
        return any(map(messages.is_transient, self._fresh.values()))

    def get(self, key: str) -> Verdict | None:
        return self._fresh.get(key, self._kept.get(key))

    def put(self, key: str, verdict: Verdict) -> None:
        self._fresh[key] = verdict

    def verdict(self, unit: Unit) -> Verdict | None:
        found = self.get(unit.key)
        return self.get(unit.positioned_key) if found is None else found

    def record(self, unit: Unit, verdict: Verdict) -> None:
        self.put(unit.positioned_key if any(diagnostic.line for diagnostic in verdict) else unit.key, verdict)

    def save(self) -> None:
        lasting = {key: verdict for key, verdict in self._fresh.items() if not messages.is_transient(verdict)}
        if lasting:
            older = islice(self._kept.items(), max(0, MAX_KEPT - len(lasting)))
            cache.keep(self._key, json.dumps(lasting | dict(older) | lasting).encode())
