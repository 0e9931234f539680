"""From the trial store to a page's section."""

from tilewright.core.errors import InputError
from tilewright.report.section import Section
from tilewright.report.summary import KernelSummary
from tilewright.tuning.records import Result, ranked
from tilewright.tuning.store import ProblemRecord, Store, open_store


def find(what: str | None) -> Section:
    """The problem with this number, counted from 1, or with this in its title. By default the latest."""
    with open_store() as store:
        problems, latest = store.problems(), store.latest()
        if latest is None:
            raise InputError(
                "nothing has been tuned yet, so there is nothing to report; tune something first"
            )
        return _section(store, latest if what is None else _chosen(problems, what))


def search_behind(summary: KernelSummary) -> Result:
    """The stored search that tried a loaded operator's design on its problem and device, or an empty one."""
    with open_store() as store:
        for problem in reversed(store.problems()):
            if (problem.title, problem.device) == (summary.title, summary.hardware):
                stored = _section(store, problem)
                # A title gives only a matrix's sizes, so the patterns are compared too.
                theirs = stored.summary.pattern, stored.summary.row_lengths
                if (
                    theirs == (summary.pattern, summary.row_lengths)
                    and Section(stored.result, summary).chosen
                ):
                    return stored.result
    return Result(None, (), 0, 0.0)


def _chosen(problems: list[ProblemRecord], what: str) -> ProblemRecord:
    numbered, words = {str(number): each for number, each in enumerate(problems, 1)}, what.strip().casefold()
    if words in numbered:
        return numbered[words]
    found = {number: each for number, each in numbered.items() if words in each.title.casefold()}
    if len(found) == 1:
        return next(iter(found.values()))
    cause = f"{len(found)} tuned problems match" if found else "no file or tuned problem matches"
    choices = (f"{number:>4}  {each.title} on {each.device}" for number, each in (found or numbered).items())
    raise InputError("\n".join([f"{cause} {what!r}; give one of these numbers:", *choices]))


def _section(store: Store, problem: ProblemRecord) -> Section:
    summary, trials = KernelSummary.from_json(store.summary(problem.key)), store.trials(problem)
    passed, winners = ranked(trials), [search.winner for search in store.searches(problem)][-1:]
    # The finals may have chosen another than the lowest time.
    best = next((trial for trial in passed if trial.config in winners), next(iter(passed), None))
    facts = problem.features, problem.title, problem.device, problem.key
    return Section(Result(best, tuple(trials), 0, 0.0, False, *facts), summary)
