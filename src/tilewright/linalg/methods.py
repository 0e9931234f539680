"""The Krylov methods, each as lists of passes and products. `kernels/` has what the passes do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    name: str
    sums: int = 0
    """How many it leaves for the next pass."""
    has_elements: bool = True
    """If not, it only advances the scalars."""
    by_groups: bool = False
    """Whether it runs once for each group of GMRES's basis."""
    combines: bool = False
    """Whether it needs a combination of the columns of that basis."""


class Product(NamedTuple):
    """`target = operator @ source`, for two of the vectors of `state.h`."""

    operator: Literal["A", "M"]
    source: str
    target: str


Phase = tuple[Pass | Product, ...]
"""It has two passes or more, or none, and its last pass leaves no sums."""


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    vectors: tuple[str, ...]
    """Besides b, x, r, p and q."""
    preconditioned: Mapping[str, str]
    """Each vector that only a preconditioner needs, and the one that stands for it if there is none."""
    restart: Phase
    """From x to the true residual, which may end the solve."""
    begin: Phase
    """From there to the first iteration. If the solve has ended, it does no harm."""
    iteration: Phase
    finish: Phase = ()
    """Brings x up to date when the loop pauses."""
    stores_scaled: bool = False
    """Whether its passes write those vectors with a diagonal too, because a product reads them."""
    iteration_apart: Phase = ()
    """If there is one, it replaces `begin` and `iteration` where other kernels apply the preconditioner."""


LOAD: Phase = Pass("measure", 2), Pass("rescale", 1), Pass("set_target", has_elements=False)
STORE: Phase = Pass("unscale", 2), Pass("conclude", has_elements=False)
_RESIDUAL = Product("A", "x", "q"), Pass("true_residual", 1)
CG_CURVATURE = Product("A", "p", "q"), Pass("cg_curvature", 1)

CG = Method(
    "cg",
    (),
    {"z": "r"},
    (*_RESIDUAL, Pass("cg_judge", has_elements=False)),
    (Pass("cg_begin", 1), Pass("cg_first", has_elements=False)),
    (*CG_CURVATURE, Pass("cg_update", 2), Pass("cg_turn")),
    iteration_apart=(
        Product("M", "r", "z"),
        Pass("cg_rho", 1),
        Pass("cg_direction"),
        *CG_CURVATURE,
        Pass("cg_step", 1),
        Pass("cg_count", has_elements=False),
    ),
)
BICGSTAB = Method(
    "bicgstab",
    ("t", "shadow"),
    {"y": "p", "z": "r"},
    (*_RESIDUAL, Pass("bicgstab_begin")),
    (),
    (
        Product("M", "p", "y"),
        Product("A", "y", "t"),
        Pass("bicgstab_shadow", 1),
        Pass("bicgstab_half"),
        Product("M", "r", "z"),
        Product("A", "z", "q"),
        Pass("bicgstab_fit", 2),
        Pass("bicgstab_update", 2),
        Pass("bicgstab_turn"),
    ),
    stores_scaled=True,
)
GMRES = Method(
    "gmres",
    ("basis", "small"),
    {"z": "r", "t": "q"},
    (*_RESIDUAL, Pass("gmres_judge", has_elements=False)),
    (Product("M", "r", "z"), Pass("gmres_measure", 1), Pass("gmres_begin")),
    (
        Product("A", "p", "t"),
        Product("M", "t", "q"),
        Pass("gmres_project", 4, by_groups=True),
        Pass("gmres_collect", has_elements=False, by_groups=True),
        Pass("gmres_subtract", 2, combines=True),
        Pass("gmres_project_again", 4, by_groups=True),
        Pass("gmres_collect_again", has_elements=False, by_groups=True),
        Pass("gmres_subtract_again", 2, combines=True),
        Pass("gmres_rotate", has_elements=False),
        Pass("gmres_extend"),
    ),
    (Pass("gmres_solve", has_elements=False), Pass("gmres_correct", combines=True)),
)
METHODS = {method.name: method for method in (CG, BICGSTAB, GMRES)}
