"""The templates, and what they may call."""

from functools import cache
from pathlib import Path

import jinja2

from tilewright.core import units
from tilewright.report import importance, roofs
from tilewright.report.html import charts, picture, tables
from tilewright.runtime.templates import environment_for
from tilewright.tuning import causes
from tilewright.tuning.records import status_summary


def render(template: str, **context: object) -> str:
    # A file's name may hold bytes that are not text.
    return _environment().get_template(template).render(context).encode(errors="replace").decode()


@cache
def _environment() -> jinja2.Environment:
    environment = environment_for(Path(__file__).parent / "templates", autoescape=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        charts=charts,
        tables=tables,
        causes=causes.causes,
        importance=importance.importance,
        fastest_with=importance.fastest_with,
        roofs_of=roofs.roofs,
    )
    environment.filters.update(
        duration=units.duration,
        size=units.size,
        significant=units.significant,
        counted=units.counted,
        grouped="{:,}".format,
        status_summary=status_summary,
        percent=_percent,
        headline=causes.headline,
        picture=picture.as_url,
    )
    return environment


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
