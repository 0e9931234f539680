"""A check of variants in SARIF 2.1.0, which code review tools show beside the lines."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from tilewright.report import check
from tilewright.report.outcome import Record

# Each rule's level and description.
_RULES = {
    "fault": ("error", "A combination of macros does not compile"),
    "needs_value": ("error", "The host supplies a macro or a file that the configuration lacks"),
    "guess": ("warning", "A combination of macros does not compile with the guessed macros"),
    "invented": ("warning", "A combination does not compile with a value that the source does not name"),
    "not_checked": ("error", "A file or a branch could not be checked"),
    "not_checkable": ("note", "A vendor's built-in or assembly needs that vendor's compiler"),
}


def _root() -> Path:
    """Review tools take paths from the top of the repository."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


def _artifact(file: str, root: Path) -> Record:
    path = Path(os.path.abspath(file))
    if not path.is_relative_to(root):
        return {"uri": path.as_uri()}
    return {"uri": quote(os.fsencode(path.relative_to(root).as_posix())), "uriBaseId": "ROOT"}


def _findings(record: Record) -> Iterator[tuple[str, Record, str]]:
    """The rule, place and text of each result."""
    for failure in record["failures"]:
        details = (line.strip() for line in check.details(failure))
        yield failure["category"], failure, "\n".join([failure["message"], *details])
    for error in record["uncheckable"]:
        yield "not_checkable", error, f"Not checkable with {error['compiler']}: {error['message']}"
    for branch in record["unreached"]:
        if branch["reason"] == "unsolved":
            yield "not_checked", branch, f"No values were found that reach {branch['directive']}"
    for file in record["unchecked"]:
        if not file["excused"]:
            yield "not_checked", file, f"Not checked: {file['reason']}"
    for file in record["files"]:
        if file["abandoned"]:
            yield "not_checked", file, f"Not checked: {check.abandoned(file)}"


def as_sarif(record: Record, version: str) -> str:
    root, results = _root(), []
    for rule, place, text in _findings(record):
        location = {
            "artifactLocation": _artifact(place["file"], root),
            "region": {"startLine": place.get("line") or 1},
        }
        # Source is full of brackets, which would make links, and of braces, which would be placeholders.
        plain = re.sub(r"([{}])", r"\1\1", re.sub(r"([\\\[\]])", r"\\\1", check.printable(text)))
        results.append(
            {
                "ruleId": rule,
                "level": _RULES[rule][0],
                "message": {"text": plain},
                "locations": [{"physicalLocation": location}],
            }
        )
    rules = [
        {"id": rule, "shortDescription": {"text": text}, "defaultConfiguration": {"level": level}}
        for rule, (level, text) in _RULES.items()
    ]
    run = {
        "tool": {"driver": {"name": "Tilewright", "version": version, "rules": rules}},
        "originalUriBaseIds": {"ROOT": {"uri": root.as_uri().removesuffix("/") + "/"}},
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"
