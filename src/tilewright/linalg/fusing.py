"""Conjugate gradients with the curvature `p . A p` summed by the product's own kernels.

That saves reading two vectors, of the ten that an iteration moves.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from tilewright.core.program import Launch
from tilewright.linalg.cycle import product_launches
from tilewright.linalg.launches import Vectors
from tilewright.linalg.layout import Layout
from tilewright.linalg.methods import CG_CURVATURE
from tilewright.linalg.workspace import Step
from tilewright.operators.dispatch import Run
from tilewright.runtime.device import LoadedProgram
from tilewright.sparse import program


def is_worthwhile(vectors: Vectors) -> bool:
    """Smaller vectors come from the cache in the time that the product's terms take to add up."""
    return bool(vectors.device.capability) and vectors.nbytes > vectors.device.cache_bytes / 8


def fused(steps: Sequence[Step], layout: Layout, product: LoadedProgram) -> list[Step]:
    """An iteration's steps. The new launches share the packed matrix with `product`, and so its values."""
    device, vectors, at = product.device, layout.vectors, steps.index(CG_CURVATURE[0])
    curvature = cast(Launch, layout.phases["iteration"][at + 1])
    launches, firsts = program.with_dot(product.launches, device.info, vectors.real)
    terms = device.zeros(firsts[-1] * vectors.real.itemsize)
    launches = product_launches(launches, vectors.dtype, layout.memory["p"], layout.memory["q"])
    pairs = zip(launches, firsts, strict=False)
    launches = [replace(each, args=(*each.args, terms, first)) for each, first in pairs]
    both = Run(device.prepare([*launches, layout.adding_up(terms, curvature)]), ())
    return [*steps[:at], both, *steps[at + len(CG_CURVATURE) :]]
