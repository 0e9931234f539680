"""A check of variants as text and as JUnit XML, from its JSON record."""

import os
import re
from collections.abc import Iterator
from xml.etree import ElementTree

from tilewright.core.units import counted, duration
from tilewright.report.outcome import Record

_SAMPLED = {
    "pairs": "past the cap, so every reachable branch and all pairs",
    "random": "past the cap and too tangled to solve, so a random sample",
}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_FURTHER_ERRORS_SHOWN = 3
_LEFT_OUT_SHOWN = 5


def _printable(text: str) -> str:
    """Source may hold anything, and neither a terminal nor XML takes that."""
    return _UNPRINTABLE.sub("\ufffd", text)


def _location(record: Record) -> str:
    return f"{record['file']}:{record['line']}" if record["line"] else str(record["file"])


def _failure(failure: Record) -> Iterator[str]:
    yield f"{_location(failure)}: {failure['kind']}: {failure['message']}"
    if failure["source"]:
        yield f"    | {failure['source']}"
    needs = [f"profile {failure['profile']}"] if failure["profile"] else []
    needs += [f"{name}={value}" for name, value in failure["macros"].items()]
    without = f", without {' or '.join(failure['unset'])}" if failure["unset"] else ""
    yield f"    Macros:    {', '.join(needs) or 'none needed'}{without}"
    yield f"    Hits:      {counted(failure['count'], 'variant')}, with {failure['compiler']}"
    if failure["hint"]:
        yield f"    If it is a macro, give it a value under [define] in tilewright.toml:  {failure['hint']}"
    yield from (f"    Also:      {more}" for more in failure["also"][:_FURTHER_ERRORS_SHOWN])
    yield f"    Reproduce: {failure['command']}"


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
    return [_printable(line) for line in lines]


def _notes(record: Record) -> Iterator[str]:
    if record["unreached"]:
        yield "Branches that no variant reached:"
        yield from (f"    {_location(branch)}: {branch['directive']}" for branch in record["unreached"])
    if unknown := record["unknown_in_rules"]:
        yield f"Rules passed over, since no file here has these macros: {', '.join(unknown)}"
    for file in record["files"]:
        if file["abandoned"]:
            left = f"{counted(file['abandoned'], 'variant')} of {file['file']}"
            yield f"Not checked: {left}, after the compiler failed so often"
    yield from (f"Not checked: {file['file']}: {file['reason']}" for file in record["unchecked"])
    yield from left_out_lines(record["left_out"])


def _totals(record: Record, *more: str) -> str:
    files = counted(len({file["file"] for file in record["files"]}), "file")
    skipped = f" ({len(record['skipped']):,} skipped)" if record["skipped"] else ""
    parts = [f"{files}{skipped}", counted(record["variants"], "variant")]
    if record["rejected"]:
        parts.append(f"{record['rejected']:,} rejected by #error")
    return ", ".join([*parts, f"{record['compiled']:,} distinct", *more])


def as_text(record: Record) -> str:
    lines = [line for failure in record["failures"] for line in (*_failure(failure), "")]
    lines += _notes(record)
    lines += [_coverage(file) for file in record["files"] if file["coverage"] in _SAMPLED]
    compilers = ", ".join(dict.fromkeys(file["compiler"] for file in record["files"]))
    lines.append(
        _totals(record, f"{counted(record['runs'], 'run')} of {compilers} in {duration(record['seconds'])}")
    )
    left = len({file["file"] for file in record["unchecked"]})
    outcome = counted(len(record["failures"]), "failure") if record["failures"] else "No failures"
    lines.append(f"{outcome}; {counted(left, 'file')} not checked" if left else outcome)
    return _printable("\n".join(lines))


def as_plan(record: Record) -> str:
    lines = []
    for file in record["files"]:
        lines.append(_coverage(file))
        if file["profiles"]:
            lines.append(f"    profiles: {', '.join(file['profiles'])}")
        for name, labels in file["macros"].items():
            lines.append(f"    {name}: {', '.join('unset' if label is None else label for label in labels)}")
    lines += *_notes(record), _totals(record, counted(record["runs"], "compilation") + " to run")
    return _printable("\n".join(lines))


def as_junit(record: Record, failures_of: list[list[Record]]) -> bytes:
    """A case for each file and compiler that passed, and one for each of its failures otherwise."""
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", name="tilewright check", time=f"{record['seconds']:.3f}"
    )

    def case(file: str, name: str, outcome: str | None = None, text: str = "", **facts: str) -> None:
        element = ElementTree.SubElement(
            suite, "testcase", classname=_printable(file), name=_printable(name), file=_printable(file)
        )
        if outcome:
            attributes = {key: _printable(fact) for key, fact in facts.items()}
            ElementTree.SubElement(element, outcome, attributes).text = _printable(text)

    for file, failures in zip(record["files"], failures_of, strict=True):
        for failure in failures:
            name = f"{file['compiler']}: {_location(failure)}: {failure['message']}"
            text = "\n".join(_failure(failure))
            case(file["file"], name, "failure", text, message=failure["message"], type=failure["kind"])
        if file["abandoned"]:
            left = f"{counted(file['abandoned'], 'variant')} left, after the compiler failed so often"
            case(file["file"], f"{file['compiler']}: not checked", "error", message=left)
        elif not failures:
            case(file["file"], file["compiler"])
    for file in record["unchecked"]:
        case(file["file"], "not checked", "skipped" if file["excused"] else "error", message=file["reason"])
    for path in record["skipped"]:
        case(path, "skipped", "skipped", message="it matches a pattern to skip")
    paths = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in suites, suite:
        element.attrib |= {key: str(len(suite.findall(path))) for key, path in paths.items()}
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)) + b"\n"
