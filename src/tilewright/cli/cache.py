"""`tilewright cache`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError
from tilewright.core.units import counted, duration, size


class Action(StrEnum):
    show = "show"
    clear = "clear"
    repair = "repair"
    export = "export"
    import_ = "import"


def cache(
    action: Annotated[
        Action, typer.Argument(metavar="ACTION", help="One of the actions above.")
    ] = Action.show,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="For export and import, such as trials.sqlite.")
    ] = None,
    binaries: Annotated[
        bool, typer.Option("--binaries", help="With clear: remove only the compiled kernels.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show or manage the stored trials and compiled kernels.

    \b
    Actions:
      show         List the tuned problems and the size of the compiled kernels.
      clear        Remove all trials and compiled kernels.
      repair       Recover what can be read from a damaged trial store.
      export FILE  Write the trials to a file, for another machine.
      import FILE  Add the trials from such a file.
    """
    from tilewright.runtime.cache import clear_binaries
    from tilewright.runtime.files import cache_directory
    from tilewright.tuning import store
    from tilewright.tuning.store import transfer

    if (file is None) == (action in (Action.export, Action.import_)):
        raise InputError("export and import take a file, such as trials.sqlite, and the others take none")
    directory = str(cache_directory())
    record: dict[str, Any]
    if file is not None:
        exporting = action == Action.export
        tally = transfer.export_store(file) if exporting else transfer.import_store(file)
        trials, problems = counted(tally.trials, "trial"), counted(tally.problems, "problem")
        record = {"file": str(file), **tally._asdict()}
        text = f"Wrote {trials} of {problems} to" if exporting else f"Added {trials} and {problems} from"
        text += f" {file}"
    elif action == Action.repair:
        tally, damaged = transfer.repair_store()
        held = f"{counted(tally.trials, 'trial')} of {counted(tally.problems, 'problem')}"
        record = {"damaged": damaged and str(damaged), **tally._asdict()}
        text = (
            f"Saved {held}; the damaged file is {damaged}"
            if damaged
            else f"The store is undamaged, with {held}"
        )
    elif action == Action.clear:
        record = {"binaries_removed": clear_binaries(), "trials_cleared": not binaries}
        removed = counted(record["binaries_removed"], "compiled kernel")
        if not binaries:
            store.clear()
            removed += " and every trial"
        text = f"Removed {removed} from {directory}"
    else:
        record, lines = _contents()
        text = "\n".join([f"Directory: {directory}", *lines])
    print(json.dumps({"directory": directory} | record) if as_json else text)


def _contents() -> tuple[dict[str, Any], list[str]]:
    from tilewright.runtime import cache as compiled
    from tilewright.tuning import store
    from tilewright.tuning.records import ranked

    with compiled.explaining_failure():
        sizes = [path.stat().st_size for path in compiled.binaries()]
    problems, lines = [], []
    if store.path().exists():
        with store.open_store() as stored:
            for number, problem in enumerate(stored.problems(), 1):
                trials = stored.trials(problem)
                best = next((trial.time for trial in ranked(trials)), None)
                facts = {"title": problem.title, "device": problem.device, "trials": len(trials)}
                problems.append(facts | {"best_time_us": best and best * 1e6})
                line = f"{number:4}  {problem.title} on {problem.device}: {counted(len(trials), 'trial')}"
                lines.append(f"{line}, best {duration(best)}" if best else line)
    totals = [f"Compiled kernels: {len(sizes):,} ({size(sum(sizes))})", f"Tuned problems: {len(problems):,}"]
    return {"binaries": len(sizes), "binary_bytes": sum(sizes), "problems": problems}, totals + lines
