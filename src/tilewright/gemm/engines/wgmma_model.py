"""A rough model of the Hopper kernel's time, by which its cases are ranked before any has run."""

import math

from tilewright.core.integers import ceil_div
from tilewright.gemm.engines.gpu import soft_max
from tilewright.gemm.engines.wgmma_plan import WgmmaPlan
from tilewright.gemm.problem import Scheduler

# For each result, the cycles of an epilogue and of each of its instructions.
_EPILOGUE_CYCLES = 0.02, 0.0055


def seconds(plan: WgmmaPlan, has_warp_mma: bool, is_paced: bool) -> float:
    """If memory bandwidth were unlimited. A case `is_paced` if it limits the stages in flight."""
    view, (m, n, k) = plan.view, plan.tile
    waves, cluster = plan.waves, plan.cluster
    blocks = ceil_div(plan.jobs, waves) * math.prod(cluster)
    problem, (rows, columns, _) = view.problem, view.typical
    # The model is in 16-bit elements.
    k = k * problem.a.itemsize // 2
    # The sides along which the last tile passes the edge of the matrix.
    uneven = (m if problem.m % (m * cluster.m) else 0) + (n if problem.n % (n * cluster.n) else 0)
    used = (
        problem.nbytes[2]
        / problem.c.itemsize
        / (plan.jobs * m * cluster.m * n * cluster.n)
        * (1 + problem.gated)
    )
    if plan.grain:
        n = min(n, int(used * n) + plan.grain // 4)
    elif problem.scheduler == Scheduler.SLICED and not view.swapped:
        # Warpgroups past a group's end are idle, which lets the others run at a higher clock.
        m = min(m, int(m * (used + (1 - used) / plan.groups)))
    # Cycles for one step, fitted to an H100. Idle multiprocessors let the others run at a higher clock.
    tensor_cores = k * m * n / 1750 * (blocks / plan.units) ** 0.2
    if has_warp_mma:
        # Bound by the instructions that unpack the weights, of which BF16 with no zero points has fewer.
        unpacks_cheaply = problem.a.dtype == "bf16" and not (problem.weights and problem.weights.has_zeros)
        tensor_cores = k * m * (1 + n / 80) / (40 if unpacks_cheaply else 29) + 70 * plan.groups
    elif problem.weights:
        # The instruction has a least width, and a warpgroup alone cannot hide its unpacking.
        tensor_cores = soft_max(tensor_cores * (1 + 8 / n), k * m / (19 if plan.groups == 1 else 30))
    elif problem.a.dtype == "fp8" and plan.groups == 1:
        tensor_cores *= 1.6
    lines = m * view.weight_share + n
    fetched = k * blocks * (min(m, rows) * view.weight_share / cluster.n + min(n, columns) / cluster.m)
    if plan.has_tile_grid:
        step = soft_max(tensor_cores, k * (0.68 * lines + 0.08 * uneven) / 32, fetched / 4250, 147 + 0.3 * k)
    else:
        loading = k * (0.4 * lines + (0 if problem.grouped else 0.65 * uneven / waves)) / 32
        step = soft_max(tensor_cores, loading, fetched / 4100, 1700 / (plan.stages - 1), 16 + 2.5 * k) + 43
        # Under a steady load, memory latency sometimes exceeds what two stages in flight can hide.
        step *= 1.05 if waves > 1 and plan.stages < 4 else 1
    # Nothing hides the first stage's loads, the meeting of a cluster, or the last tile's way out.
    ends = 0.59 * k * lines / 32 + m * n * (0.3 * (1 - 1 / cluster.k) + 0.65 / plan.z_width)
    ends += (360 if cluster.m * cluster.n > 1 else 0) + (315 if cluster.k > 1 else 0)
    ends += 0 if problem.c.by_row else 0.045 * m * n
    if plan.writes_c and (epilogue := problem.whole_epilogue):
        ends += (
            waves * m * n / (1 + epilogue.gated) * (_EPILOGUE_CYCLES[0] + _EPILOGUE_CYCLES[1] * epilogue.cost)
        )
        ends += waves * m * n * 0.4 if epilogue.gated and view.swapped else 0
    # Large clusters that fill the card are spread unevenly over its GPCs.
    crowding = 1.09 if plan.has_tile_grid and math.prod(cluster) > 2 and blocks > 0.82 * plan.units else 1
    pacing = 1.0
    if is_paced:
        # Fewer stages in flight shorten the backlog of a streamed B. Elsewhere only a trial can tell.
        pacing = 1.01 if not plan.streams_x else 0.93 if problem.weights else 0.98
    return pacing * crowding * (waves * plan.steps * step + ends) / 1.6e9
