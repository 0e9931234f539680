"""A check of variants as text and as JUnit XML, from its JSON record."""

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from xml.etree import ElementTree

from tilewright.core.units import counted, duration
from tilewright.report.outcome import Record

_SAMPLED = {
    "pairs": "past the cap, so every reachable branch and all pairs",
    "random": "past the cap and too tangled to solve, so a random sample",
    "partial": "not fully checked, since a branch may be reachable and was not reached",
}
HEADINGS = {
    "guess": "Failures that may rest on a guess",
    "invented": "Failures that need a value which the source does not name",
}
UNCHECKABLE = "Not checkable here, since they need a vendor's own compiler"
UNREACHED = {
    "unsolved": "Not checked, since no values were found that reach them (list some under [values])",
    "compiler": "Branches for another compiler or target",
    "configuration": "Branches that the fixed macros, listed values or rules leave out",
    "dead": "Branches that no variant can reach",
}
_KINDS = {"needs_value": "for missing values", "guess": "with a guess", "invented": "with an invented value"}
_NO_BREAK = "\0"
_WIDTH = 110
_GUESSES_SHOWN = 4
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_FURTHER_ERRORS_SHOWN = 3
_LEFT_OUT_SHOWN = 5


def printable(text: str) -> str:
    """Source may hold anything, and neither a terminal nor XML takes that."""
    return _UNPRINTABLE.sub("\ufffd", text)


def _location(record: Record) -> str:
    return f"{record['file']}:{record['line']}" if record["line"] else str(record["file"])


def _shortened(items: Sequence[str], shown: int) -> str:
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more


def details(failure: Record) -> Iterator[str]:
    """The indented lines under a failure's message."""
    if failure["source"]:
        yield f"    | {failure['source']}"
    if failure["category"] == "needs_value":
        yield "    The check went on with guesses. `--init` writes them to tilewright.toml to be edited."
        if failure["hint"]:
            guesses = "; ".join(line.replace(" ", _NO_BREAK) for line in failure["hint"].split("\n"))
            lines = textwrap.wrap(
                guesses,
                _WIDTH,
                initial_indent="    Guessed:   ",
                subsequent_indent=" " * 15,
                break_long_words=False,
                break_on_hyphens=False,
            )
            yield from (line.replace(_NO_BREAK, " ") for line in lines)
        yield f"    Reproduce: {failure['command']}"
        return
    needs = [f"profile {failure['profile']}"] if failure["profile"] else []
    needs += [f"{name}={value}" for name, value in failure["macros"].items()]
    needs += [f"without {' or '.join(failure['unset'])}"] if failure["unset"] else []
    yield f"    Macros:    {', '.join(needs) or 'none needed'}"
    if guessed := [f"{name}={text}" for name, text in failure["guesses"].items()]:
        yield f"    Guessed:   {_shortened(guessed, _GUESSES_SHOWN)}"
    yield f"    Fails in:  {counted(failure['count'], 'variant')}, with {failure['compiler']}"
    if failure["hint"]:
        yield f"    If it is a macro, give it a value under [define] in tilewright.toml:  {failure['hint']}"
    if failure["rule"]:
        yield f"    If that value is never passed, say so in tilewright.toml:  {failure['rule']}"
    yield from (f"    Also:      {more}" for more in failure["also"][:_FURTHER_ERRORS_SHOWN])
    yield f"    Reproduce: {failure['command']}"


def _failure(failure: Record) -> list[str]:
    return [f"{_location(failure)}: {failure['kind']}: {failure['message']}", *details(failure)]


def _failures(record: Record) -> Iterator[str]:
    for category, failures in groupby(record["failures"], itemgetter("category")):
        if category in HEADINGS:
            yield from (f"{HEADINGS[category]}:", "")
        yield from (line for failure in failures for line in (*_failure(failure), ""))


def abandoned(file: Record) -> str:
    return f"{counted(file['abandoned'], 'variant')} of {file['file']}, after the compiler failed so often"


def holes(record: Record) -> list[Record]:
    """The branches that might be reachable and were not checked."""
    return [branch for branch in record["unreached"] if branch["reason"] == "unsolved"]


def outcome(record: Record) -> str:
    """Such as "3 failures (1 with a guess); 1 file not checked"."""
    counts = Counter(failure["category"] for failure in record["failures"])
    kinds = ", ".join(
        f"{counts[category]:,} {words}" for category, words in _KINDS.items() if counts[category]
    )
    parts = [
        counted(counts.total(), "failure") + (f" ({kinds})" if kinds else "") if counts else "No failures"
    ]
    if left := {file["file"] for file in record["unchecked"]}:
        parts.append(f"{counted(len(left), 'file')} not checked")
    if partly := {branch["file"] for branch in holes(record)}:
        parts.append(f"{counted(len(partly), 'file')} not fully checked")
    return "; ".join(parts)


def _coverage(file: Record) -> str:
    total, subject = file["combinations"], f"{file['file']} with {file['compiler']}"
    of = f"{total:,}" if total < 10**15 else f"about 10^{len(str(total)) - 1}"
    if file["coverage"] in _SAMPLED:
        return f"{subject}: {file['variants']:,} of {of} variants: {_SAMPLED[file['coverage']]}"
    return f"{subject}: {counted(file['variants'], 'variant')}, exhaustive"


def left_out_lines(left_out: list[Record]) -> list[str]:
    """A line for each reason, with its first few paths and one of every other ending."""
    groups: dict[str, list[str]] = {}
    for each in left_out:
        groups.setdefault(each["reason"], []).append(each["path"])
    lines = []
    for reason, paths in groups.items():
        one_of_each = {os.path.splitext(path)[1]: path for path in reversed(paths)}.values()
        shown = {*one_of_each, *paths[:_LEFT_OUT_SHOWN]}
        more = f" and {len(paths) - len(shown):,} more" if len(paths) > len(shown) else ""
        lines.append(f"Left out ({reason}): {', '.join(path for path in paths if path in shown)}{more}")
    return [printable(line) for line in lines]


def _notes(record: Record) -> Iterator[str]:
    if record["uncheckable"]:
        yield f"{UNCHECKABLE}:"
        yield from (f"    {_location(error)}: {error['source']}" for error in record["uncheckable"])
    for reason, heading in UNREACHED.items():
        if branches := [branch for branch in record["unreached"] if branch["reason"] == reason]:
            yield f"{heading}:"
            yield from (f"    {_location(branch)}: {branch['directive']}" for branch in branches)
    if unknown := record["unknown_in_rules"]:
        yield f"Rules passed over, since no file here has these macros: {', '.join(unknown)}"
    yield from (f"Not checked: {abandoned(file)}" for file in record["files"] if file["abandoned"])
    yield from (f"Not checked: {file['file']}: {file['reason']}" for file in record["unchecked"])
    yield from left_out_lines(record["left_out"])


def _totals(record: Record, *more: str) -> str:
    files = counted(len({file["file"] for file in record["files"]}), "file")
    skipped = f" ({len(record['skipped']):,} skipped)" if record["skipped"] else ""
    parts = [f"{files}{skipped}", counted(record["variants"], "variant")]
    if record["rejected"]:
        parts.append(f"{record['rejected']:,} rejected by #error")
    return ", ".join([*parts, f"{counted(record['compiled'], 'different text')}", *more])


def as_text(record: Record) -> str:
    lines = [*_failures(record), *_notes(record)]
    lines += [_coverage(file) for file in record["files"] if file["coverage"] in _SAMPLED]
    compilers = ", ".join(dict.fromkeys(file["compiler"] for file in record["files"]))
    lines.append(
        _totals(record, f"{counted(record['runs'], 'run')} of {compilers} in {duration(record['seconds'])}")
    )
    lines.append(outcome(record))
    return printable("\n".join(lines))


def as_plan(record: Record) -> str:
    lines = []
    for file in record["files"]:
        lines.append(_coverage(file))
        if file["profiles"]:
            lines.append(f"    profiles: {', '.join(file['profiles'])}")
        for name, labels in file["macros"].items():
            lines.append(f"    {name}: {', '.join('unset' if label is None else label for label in labels)}")
    lines += *_notes(record), _totals(record, counted(record["runs"], "compilation") + " to run")
    return printable("\n".join(lines))


def as_junit(record: Record, failures_of: list[list[Record]]) -> bytes:
    """A case for each file and compiler that passed, and one for each of its failures otherwise."""
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", name="tilewright check", time=f"{record['seconds']:.3f}"
    )

    def case(file: str, name: str, outcome: str | None = None, text: str = "", **facts: str) -> None:
        element = ElementTree.SubElement(
            suite, "testcase", classname=printable(file), name=printable(name), file=printable(file)
        )
        if outcome:
            attributes = {key: printable(fact) for key, fact in facts.items()}
            ElementTree.SubElement(element, outcome, attributes).text = printable(text)

    for file, failures in zip(record["files"], failures_of, strict=True):
        for failure in failures:
            name = f"{file['compiler']}: {_location(failure)}: {failure['message']}"
            text = "\n".join(_failure(failure))
            case(file["file"], name, "failure", text, message=failure["message"], type=failure["kind"])
        if file["abandoned"]:
            case(file["file"], f"{file['compiler']}: not checked", "error", message=abandoned(file))
        elif not failures:
            case(file["file"], file["compiler"])
    for file in record["unchecked"]:
        case(file["file"], "not checked", "skipped" if file["excused"] else "error", message=file["reason"])
    for branch in holes(record):
        message = f"no values were found that reach {branch['directive']}"
        case(branch["file"], f"{_location(branch)}: not checked", "error", message=message)
    for error in record["uncheckable"]:
        case(error["file"], f"{_location(error)}: not checkable here", "skipped", message=error["message"])
    for path in record["skipped"]:
        case(path, "skipped", "skipped", message="it matches a pattern to skip")
    paths = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in suites, suite:
        element.attrib |= {key: str(len(suite.findall(path))) for key, path in paths.items()}
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)) + b"\n"
