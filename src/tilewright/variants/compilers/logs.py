"""Compilers' logs to diagnostics."""

import re
import signal

from tilewright.variants.compilers.base import Diagnostic, Job, run

_SEVERITY = r"(?:fatal |catastrophic )?(?P<severity>error|warning|fatal)(?: #[\w-]+)?"
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        # PoCL
        rf"{_SEVERITY}: (?P<path>.*?):(?P<line>\d+):\d+(?: <Spelling=.*?>)?: (?P<message>.*)",
        # GCC, Clang, most drivers, and the assembler
        rf"(?P<path>(?! {{4}}).*?):(?P<line>\d+):(?:\d+:)? {_SEVERITY}: (?P<message>.*)",
        # NVRTC
        rf"(?P<path>\S.*?)\((?P<line>\d+)\): {_SEVERITY}: (?P<message>.*)",
        # Older drivers
        rf'"(?P<path>.*)", line (?P<line>\d+): {_SEVERITY}: ?(?P<message>.*)',
        # With no place in the source
        rf"(?P<path>)(?P<line>)(?:<command.line>: |cc1: |ptxas (?:.*?; )?)?{_SEVERITY} *: (?P<message>.*)",
    )
]
_EXPANSION = re.compile(r"(.*?):(\d+):\d+: note: in expansion of macro")
# A full disk or a lack of memory counts as a crash, since it says nothing about the source.
_CRASH = re.compile(
    r"^\S.*(?:internal compiler error|command failed due to signal|signal terminated program).*"
    r"|^\S.*: (?:out of memory(?: allocating .*)?|Cannot allocate memory|No space left on device)$",
    re.MULTILINE,
)


def diagnostics(log: str, failed: bool, job: Job) -> list[Diagnostic]:
    """The diagnostics that fail the job. A failed compilation has at least one, whatever its log says."""
    if failed and (crash := _CRASH.search(log)):
        return [Diagnostic(None, None, f"the compiler crashed: {crash[0]}", "crash")]
    found: list[Diagnostic] = []
    for line in log.splitlines():
        if match := next(filter(None, (form.fullmatch(line) for form in _FORMS)), None):
            is_warning = match["severity"].lower() == "warning"
            location = job.location(match["path"], int(match["line"] or 0))
            found.append(
                Diagnostic(*location, match["message"].strip(), "warning" if is_warning else "error")
            )
        elif found and found[-1].line is None and (match := _EXPANSION.match(line)):
            # GCC puts an error in a macro's value on the command line.
            found[-1] = Diagnostic(*job.location(match[1], int(match[2])), *found[-1][2:])
    if failed and not any(diagnostic.kind == "error" for diagnostic in found):
        summary = " ".join(log.split())[:300]
        found.append(Diagnostic(None, None, summary or "the compiler failed, and gave no reason"))
    return [diagnostic for diagnostic in found if (job.warnings if diagnostic.kind == "warning" else failed)]


def of_program(command: list[str], job: Job) -> list[Diagnostic]:
    done = run(command)
    # A shell that wraps the compiler adds 128 to the signal.
    if (number := -done.returncode if done.returncode < 0 else done.returncode - 128) in range(1, 32):
        return [Diagnostic(None, None, f"the compiler crashed: {signal.strsignal(number)}", "crash")]
    return diagnostics(done.stderr, done.returncode != 0, job)
