"""`tilewright cache`."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer


class Action(StrEnum):
    show = "show"
    clear = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="Show what is stored, or remove it.")] = Action.show,
    binaries: Annotated[bool, typer.Option("--binaries", help="With clear: keep the trials.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Show or clear the compiled kernels and the stored trials."""
    from tilewright.report.units import counted, duration, size
    from tilewright.runtime import cache as compiled
    from tilewright.tuning import store
    from tilewright.tuning.records import ranked

    record: dict[str, Any] = {"directory": str(compiled.directory())}
    if action == Action.clear:
        record |= {"binaries_removed": compiled.clear_binaries(), "trials_cleared": not binaries}
        if not binaries:
            store.clear()
        removed = counted(record["binaries_removed"], "compiled kernel") + " and every trial" * (not binaries)
        print(json.dumps(record) if as_json else f"Removed {removed} from {record['directory']}")
        return

    with compiled.explaining_failure():
        sizes = [path.stat().st_size for path in compiled.binaries()]
    record |= {"binaries": len(sizes), "binary_bytes": sum(sizes), "problems": []}
    lines = [f"Directory: {record['directory']}", f"Compiled kernels: {len(sizes):,} ({size(sum(sizes))})"]
    if store.path().exists():
        with store.open_store() as stored:
            for problem in stored.problems():
                trials = stored.trials(problem)
                best = next((trial.time for trial in ranked(trials)), None)
                facts = {"title": problem.title, "device": problem.device, "trials": len(trials)}
                record["problems"].append(facts | {"best_time_us": best and best * 1e6})
                fastest = f", best {duration(best)}" if best else ""
                lines.append(
                    f"  {problem.title} on {problem.device}: {counted(len(trials), 'trial')}{fastest}"
                )
    lines.insert(2, f"Tuned problems: {len(record['problems']):,}")
    print(json.dumps(record) if as_json else "\n".join(lines))
