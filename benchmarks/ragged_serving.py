"""Expert decode and LoRA on a GPU: our plans, and PyTorch's ways to the same products.

Each case has several layers, whose steps take turns so that no weight is still in L2 when it is next read.
The peers get their sorting, offsets, padding and gathers of activations for nothing, and either layout of the
weights. We read the layout that models are saved in.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import torch

import tilewright as tw
from tilewright.ragged import RaggedArray

EXPERTS, CHOSEN, EXPERT_LAYERS = 128, 8, 8
REQUESTS, RANKS, WIDTH, LORA_LAYERS = 64, (8, 16, 32, 64), 4096, 16


@dataclass
class Case:
    plans: list = field(default_factory=list)
    indices: list = field(default_factory=list)
    peers: dict = field(default_factory=lambda: defaultdict(list))
    """A function for each layer."""
    nbytes: int = 0
    """Of the distinct weights, over all layers."""

    def add_plan(self, a, first_js, ids, x, x_js, y, out, exact, options):
        """The plan is made before its routing is known."""
        plan = tw.ragged.plan_gemv(1, a, first_js, x, x_js, 0, y, **options)
        plan.update_indices(ids)
        plan()
        _require_close(out, exact)
        self.plans.append(plan)
        self.indices.append(ids)

    def add_peer(self, name, work, exact, tidy=lambda result: result):
        """`tidy` is not timed."""
        _require_close(tidy(work()), exact)
        self.peers[name].append(work)

    def routed(self):
        """A function for each layer, which gives the plan new indices and runs it."""
        return [partial(_route, *layer) for layer in zip(self.plans, self.indices, strict=True)]


def _route(plan, ids):
    plan.update_indices(ids)
    plan()


def _require_close(result, exact):
    torch.testing.assert_close(
        result.double().flatten(), exact.flatten(), rtol=2**-7, atol=2**-7 * exact.std().item()
    )


def _random(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _layouts(weights):
    return {"": weights, ", transposed": weights.mT.contiguous().mT}


def _gathered_bmm(weights, ids, x):
    if weights.is_contiguous():
        return torch.bmm(weights[ids], x)
    return torch.bmm(x.mT, weights.mT[ids]).mT


def experts(batch, height, width, **options):
    case, terms = Case(), batch * CHOSEN
    # The way up reads each token's vector, and the way down one for each of its experts.
    x_js = torch.arange(terms) // (CHOSEN if width > height else 1)
    for _ in range(EXPERT_LAYERS):
        weights, x = _random(EXPERTS, height, width), _random(int(x_js[-1]) + 1, width)
        ids = torch.rand(batch, EXPERTS, device="cuda").topk(CHOSEN).indices.flatten()
        xs, out = x[x_js], torch.full((terms, height), torch.nan, device="cuda", dtype=torch.bfloat16)
        exact = torch.bmm(weights[ids].double(), xs.double()[:, :, None])[:, :, 0]
        a, vectors, y = map(RaggedArray.from_buffer, (weights, x, out))
        case.add_plan(a, range(terms), ids, vectors, x_js, y, out, exact, options)
        case.nbytes += len(ids.unique()) * weights[0].nbytes

        order, counts = ids.argsort(), ids.bincount(minlength=EXPERTS)
        ends, tokens = counts.cumsum(0).int(), torch.arange(terms, device="cuda") // CHOSEN
        padded = x.new_zeros(EXPERTS, batch, width).index_put((ids, tokens), xs)
        for layout, held in _layouts(weights).items():
            case.add_peer(f"gather and bmm{layout}", partial(_gathered_bmm, held, ids, xs[:, :, None]), exact)
            work = partial(torch.bmm, padded, held.mT)
            case.add_peer(f"padded bmm{layout}", work, exact, lambda y, at=(ids, tokens): y[at])
            work = partial(torch._grouped_mm, xs[order], held.mT, ends)
            case.add_peer(f"_grouped_mm{layout}", work, exact[order])
    return case


def lora(expands, **options):
    """Every request has an adapter of its own, so the padded bmm needs no gather."""
    case, most = Case(), max(RANKS)
    ranks = torch.tensor(RANKS)[torch.randperm(REQUESTS) % len(RANKS)].tolist()
    ids, ends = torch.arange(REQUESTS, device="cuda"), torch.tensor(ranks).cumsum(0).int().cuda()
    used = torch.arange(most, device="cuda") < torch.tensor(ranks).cuda()[:, None]
    shapes = [(WIDTH, rank) if expands else (rank, WIDTH) for rank in ranks]
    heights, widths = zip(*shapes, strict=True)
    for _ in range(LORA_LAYERS):
        matrices, x = [_random(*shape) for shape in shapes], _random(sum(widths))
        flat = torch.cat([matrix.flatten() for matrix in matrices])
        exact = torch.cat([a.double() @ v.double() for a, v in zip(matrices, x.split(widths), strict=True)])
        out = torch.full_like(exact, torch.nan, dtype=torch.bfloat16)
        a, vectors, y = (
            RaggedArray.from_buffer(buffer, shapes=sizes)
            for buffer, sizes in ((flat, shapes), (x, widths), (out, heights))
        )
        case.add_plan(a, range(REQUESTS), ids, vectors, range(REQUESTS), y, out, exact, options)
        case.nbytes += flat.nbytes

        stack, xs = x.new_zeros(REQUESTS, max(heights), max(widths)), x.new_zeros(REQUESTS, max(widths), 1)
        for i, (matrix, vector) in enumerate(zip(matrices, x.split(widths), strict=True)):
            stack[i, : heights[i], : widths[i]], xs[i, : widths[i], 0] = matrix, vector
        tidy = torch.flatten if expands else lambda y: y.view(REQUESTS, most)[used]
        for layout, held in _layouts(stack).items():
            case.add_peer(f"gather and bmm{layout}", partial(_gathered_bmm, held, ids, xs), exact, tidy)
            case.add_peer(f"padded bmm{layout}", partial(torch.bmm, held, xs), exact, tidy)
            case.add_peer(f"padded bmm of rows{layout}", partial(torch.bmm, xs.mT, held.mT), exact, tidy)
        for layout, held in _layouts(torch.cat(matrices, int(expands))).items():
            left = x[None] if expands else xs.view(REQUESTS, 1, WIDTH)
            case.add_peer(f"_grouped_mm{layout}", partial(torch._grouped_mm, left, held.T, ends), exact)
    return case


CASES = {
    **{
        f"experts, batch {batch}, {height} x {width}": partial(experts, batch, height, width)
        for batch in (1, 8)
        for height, width in ((768, 2048), (2048, 768))
    },
    "LoRA, down to the rank": partial(lora, False),
    "LoRA, up from the rank": partial(lora, True),
}
