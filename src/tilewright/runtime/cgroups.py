"""The limits on processor time and memory that Linux control groups put on this process.

Containers, systemd and batch schedulers set them, and the usual ways to count cores and memory ignore them.
A group is bound by its own limits and by those of every group above it. Versions 1 and 2 name the files
differently, and a machine may mount both.
"""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
# Each version's files for the limit and for the use, and the prefix of its statistics that include subgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quota() -> float:
    """How many cores' worth of time the process may use. Infinite if there is no quota."""
    return _cpu_quota(_PROCESS)


def memory_limit() -> float:
    """In bytes. Infinite if there is none."""
    return min((limit for limit, *_ in _memory_limits(_PROCESS)), default=math.inf)


def memory_left() -> float:
    """The bytes that can still be allocated. Cached files count as free, since the kernel would drop them."""
    left = math.inf
    for limit, usage_file, prefix in _memory_limits(_PROCESS):
        words = _words(usage_file.with_name("memory.stat"))
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        cached = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
        used = sum(map(int, _words(usage_file)))
        left = min(left, max(limit - max(used - cached, 0), 0))
    return left


@cache
def _cpu_quota(process: Path) -> float:
    quotas = []
    for folder in _folders(process, "cpu"):
        version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or version_1:
            # With no quota, version 2 has "max" here and version 1 has -1.
            case [quota, period] if quota.isdecimal():
                quotas.append(int(quota) / int(period))
    return min(quotas, default=math.inf)


@cache
def _memory_limits(process: Path) -> list[tuple[int, Path, str]]:
    """With no limit, version 2 has "max" and version 1 has a number near 2^63."""
    return [
        (int(word), folder / usage_file, prefix)
        for folder in _folders(process, "memory")
        for limit_file, usage_file, prefix in _MEMORY_FILES
        for word in _words(folder / limit_file)
        if word.isdecimal() and int(word) < 2**62
    ]


def _folders(process: Path, controller: str) -> list[Path]:
    """The folders of the process's groups, and of the groups above them as far up as is mounted."""
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    folders = []
    for line in _lines(process / "mountinfo"):
        mount, _, source = line.partition(" - ")
        root, mount_point = map(_unescaped, mount.split(" ")[3:5])
        kind, *_, options = source.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container mounts only its own part of the tree.
            inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            folders += [Path(mount_point, each) for each in (inside, *inside.parents)]
    return folders


def _unescaped(path: str) -> str:
    """mountinfo writes a space or a backslash in octal, as \\040."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return [line for line in os.fsdecode(path.read_bytes()).split("\n") if line]
    return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
