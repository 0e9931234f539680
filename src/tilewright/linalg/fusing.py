"""Conjugate gradients with the curvature `p . A p` summed by the product's own kernels.

That saves reading two vectors, of the ten that an iteration moves.
"""

from dataclasses import replace

from tilewright.core.program import Launch
from tilewright.linalg.cycle import product_launches
from tilewright.linalg.launches import Vectors
from tilewright.linalg.layout import Layout
from tilewright.runtime.device import LoadedProgram
from tilewright.sparse import program

REPLACED_STEPS = 2
"""The first of an iteration: the product, and the pass after it."""


def is_worthwhile(vectors: Vectors) -> bool:
    """Smaller vectors come from the cache in the time that the product's terms take to add up."""
    return bool(vectors.device.capability) and vectors.nbytes > vectors.device.cache_bytes / 8


def product_and_curvature(layout: Layout, product: LoadedProgram) -> list[Launch]:
    """They share the packed matrix with `product`, and so follow its values."""
    device, vectors = product.device, layout.vectors
    launches, firsts = program.with_dot(product.launches, device.info, vectors.real)
    terms = device.zeros(firsts[-1] * vectors.real.itemsize)
    launches = product_launches(launches, vectors.dtype, layout.memory["p"], layout.memory["q"])
    pairs = zip(launches, firsts, strict=False)
    return [
        *(replace(each, args=(*each.args, terms, first)) for each, first in pairs),
        layout.adding_up(terms),
    ]
