"""The trials that failed or were pruned, grouped by cause."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.tuning.records import Status, Trial
from tilewright.tuning.space import Config, config_text

_COMPLAINT = re.compile(r"\berror\b[^:\n]{0,20}: *(?:\S+:\d+:\d+: *)?(.+)")
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")
_LONGEST_HEADLINE = 200
_MAX_SUSPECTS = 3
_MAX_EXPLAINED = 8


@dataclass(frozen=True)
class Cause:
    status: Status
    numbers: tuple[int, ...]
    """The positions of its trials in the search, counted from 1."""
    example: Trial
    suspects: Config
    """Up to three parameter values that all its trials share, and no passing trial has together."""


def headline(trial: Trial) -> str:
    """A compiler's first error, without its file and line; otherwise the first line."""
    complaint = _COMPLAINT.search(trial.detail) if trial.status == "compile_error" else None
    line = complaint[1] if complaint else trial.detail.strip().partition("\n")[0]
    return line if len(line) <= _LONGEST_HEADLINE else f"{line[:_LONGEST_HEADLINE]}..."


def causes(trials: Sequence[Trial], most: int) -> list[Cause]:
    """Messages that differ only in their figures are one cause. The commonest first, and pruning last."""
    groups: dict[tuple[Status, str], dict[int, Trial]] = {}
    for number, trial in enumerate(trials, 1):
        if trial.status != "ok":
            # A crash's figure is a signal or an error code, which is the cause itself.
            words = headline(trial) if trial.status == "crash" else _NUMBER.sub("0", headline(trial))
            groups.setdefault((trial.status, words), {})[number] = trial
    passed = [trial.config for trial in trials if trial.status == "ok"]
    found = []
    in_order = sorted(groups.items(), key=lambda pair: (pair[0][0] == "pruned", -len(pair[1])))
    for (status, _), group in in_order[:most]:
        members = list(group.values())
        found.append(Cause(status, tuple(group), members[0], _suspects(members, passed)))
    return found


def _suspects(group: list[Trial], passed: list[Config]) -> Config:
    """Chosen greedily: each next value is the one that the fewest passing trials still share."""
    if len(group) < 2:
        return {}

    def having(configs: list[Config], name: str) -> list[Config]:
        return [config for config in configs if name in config and config[name] == first[name]]

    first, failed = group[0].config, [trial.config for trial in group]
    shared = [name for name in first if len(having(failed, name)) == len(failed)]
    suspects: Config = {}
    while shared and passed and len(suspects) < _MAX_SUSPECTS:
        name, passed = min(((name, having(passed, name)) for name in shared), key=lambda pair: len(pair[1]))
        suspects[name] = first[name]
        shared.remove(name)
    return {} if passed else suspects


def explained(trials: Sequence[Trial]) -> str:
    """For an error message: a line for each of the commonest causes, with an example."""
    found, lines = causes(trials, _MAX_EXPLAINED), []
    for cause in found:
        example = config_text(cause.example.config)
        where = f", {'such as' if cause.numbers[1:] else 'for'} {example}" if example else ""
        lines.append(f"  {len(cause.numbers)} {cause.status} ({headline(cause.example)}){where}")
    rest = sum(trial.status != "ok" for trial in trials) - sum(len(cause.numbers) for cause in found)
    if rest:
        lines.append(f"  {rest} for other reasons")
    return "\n".join(lines)
