"""`tilewright cache`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError


class Action(StrEnum):
    show = "show"
    clear = "clear"
    repair = "repair"
    export = "export"
    import_ = "import"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do with what is stored.")] = Action.show,
    file: Annotated[Path | None, typer.Argument(help="With export and import: the file of trials.")] = None,
    binaries: Annotated[bool, typer.Option("--binaries", help="With clear: keep the trials.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show, clear or repair what is stored, or carry the trials to another machine."""
    from tilewright.core.units import counted, duration, size
    from tilewright.runtime import cache as compiled
    from tilewright.runtime.files import cache_directory
    from tilewright.tuning import store
    from tilewright.tuning.records import ranked
    from tilewright.tuning.store import transfer

    record: dict[str, Any] = {"directory": str(cache_directory())}
    if (file is None) == (action in (Action.export, Action.import_)):
        raise InputError("export and import take a file, such as trials.sqlite, and the others take none")
    if file is not None:
        exporting = action == Action.export
        tally = (transfer.export_store if exporting else transfer.import_store)(file)
        trials, problems = counted(tally.trials, "trial"), counted(tally.problems, "problem")
        words = (
            f"Wrote {trials} of {problems} to {file}"
            if exporting
            else f"Added {trials} and {problems} from {file}"
        )
        print(json.dumps(record | {"file": str(file), **tally._asdict()}) if as_json else words)
        return
    if action == Action.repair:
        tally, kept = transfer.repair_store()
        held = f"{counted(tally.trials, 'trial')} of {counted(tally.problems, 'problem')}"
        words = f"Saved {held}; the damaged file is {kept}" if kept else f"The store is sound, with {held}"
        print(json.dumps(record | {"damaged": kept and str(kept), **tally._asdict()}) if as_json else words)
        return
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
            for number, problem in enumerate(stored.problems(), 1):
                tried = stored.trials(problem)
                best = next((trial.time for trial in ranked(tried)), None)
                facts = {"title": problem.title, "device": problem.device, "trials": len(tried)}
                record["problems"].append(facts | {"best_time_us": best and best * 1e6})
                fastest = f", best {duration(best)}" if best else ""
                lines.append(
                    f"{number:4}  {problem.title} on {problem.device}: "
                    f"{counted(len(tried), 'trial')}{fastest}"
                )
    lines.insert(2, f"Tuned problems: {len(record['problems']):,}")
    print(json.dumps(record) if as_json else "\n".join(lines))
