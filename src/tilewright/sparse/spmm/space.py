"""The configurations of a problem, and the guesses among them. `docs/graphs.md` lists the parameters."""

from typing import Any

from tilewright.core.integers import ceil_div, ceil_pow2, floor_pow2
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.graph.operators import WARP
from tilewright.sparse.space.context import up_to
from tilewright.sparse.spmm.problem import HALVES, Pattern, Problem
from tilewright.sparse.spmm.program import shared_bytes, vector_of
from tilewright.tuning.space import Config, Space

_SIZES = [8, 16, 32, 64, 128, 256, 1024, 4096]
_MAX_SHARED_BYTES = 16 << 10
# What a core's own caches hold of a block, and the fewest entries of a row in a panel that repay it.
_PANEL_BYTES, _CACHED_BYTES, _MIN_PANEL_ENTRIES = (128 << 10, 512 << 10), 2 << 20, 8
_RESIDENT_THREADS, _WARPS_A_UNIT, _LONG_ROW = 1024, 16, 256


def space_of(pattern: Pattern, problem: Problem, device: DeviceInfo) -> Space:
    vectors, is_product = ceil_div(problem.k, vector_of(problem, device)), problem.operation == "product"
    parameters: dict[str, list[Any]] = {
        "clustered": [False, True] if pattern.rows == pattern.columns else [False]
    }
    if device.kind == "cpu":
        mean = pattern.nnz / max(pattern.rows * pattern.columns, 1)
        panels = (64 << shift for shift in range(16))
        parameters |= {
            "stack": up_to(
                [1, 2, 4, 8, 16] if device.vector_bytes == 64 else [1, 2, 4, 8], vectors if is_product else 1
            ),
            "prefetch": [0, 4, 16],
            "panel": [
                0,
                *(
                    each
                    for each in panels
                    if each < pattern.columns and each * mean >= _MIN_PANEL_ENTRIES / 2
                ),
            ],
            "units": [1, 4, 16, 64],
            "threads": sorted({1, ceil_div(device.units, 2), device.units}),
        }
        return Space(parameters)
    lanes = [1, 2, 4, 8, 16, 32] if is_product else [1, 2, 4, 8, 16] if device.capability else [1]
    parameters |= {
        "lanes": up_to(lanes, vectors),
        "stack": up_to([1, 2, 4], vectors if is_product else 1),
        "unroll": [2, 4, 8, 16],
        "block": [size for size in (64, 128, 256, 512, 1024) if size <= max(device.block_threads, 64)],
        "depth": _SIZES,
        "longest": up_to(_SIZES, int(pattern.lengths.max(initial=0))),
    }

    def fits(block: int, lanes: int, stack: int, unroll: int) -> bool:
        config = {"block": block, "lanes": lanes, "stack": stack}
        has_room = shared_bytes(problem, device, config, vector_of(problem, device)) <= _MAX_SHARED_BYTES
        # More loads in flight than this spill registers.
        has_registers = stack * unroll <= (8 if block == 1024 else 16)
        return has_room and has_registers and (lanes * stack < 2 * vectors if is_product else lanes <= unroll)

    return Space(parameters, fits)


def priors_of(pattern: Pattern, problem: Problem, device: DeviceInfo, space: Space) -> list[Config]:
    """The first is the heuristic's choice."""
    first, changes = (_on_cpu if device.kind == "cpu" else _on_gpu)(pattern, problem, device)
    priors: list[Config] = []
    for change in {}, *changes, {"clustered": True}, {"block": 64, "stack": 1}:
        wanted = first | change
        config = {name: _nearest(values, wanted[name]) for name, values in space.parameters.items()}
        if config in space and config not in priors:
            priors.append(config)
    return priors


def _nearest(values: list[Any], wanted: Any) -> Any:
    """The largest that is no more, or else the first."""
    return max((each for each in values if each <= wanted), default=values[0])


def _on_cpu(pattern: Pattern, problem: Problem, device: DeviceInfo) -> tuple[Config, list[Config]]:
    """Clusters seldom repay the scattered reads of values and writes of results."""
    row_bytes = max(problem.k * problem.dtype.itemsize, 1)
    density, block_bytes = pattern.nnz / max(pattern.rows * pattern.columns, 1), pattern.columns * row_bytes
    panels = [floor_pow2(size / min(row_bytes, 1024)) for size in _PANEL_BYTES]
    fitting = (each for each in panels if each * density >= 2 * _MIN_PANEL_ENTRIES)
    panel = next(fitting, 0) if block_bytes > _CACHED_BYTES else 0
    is_far = not panel and row_bytes > 64 and block_bytes > 2 * _CACHED_BYTES and pattern.reuse < 3
    first = {"clustered": False, "stack": 16, "prefetch": 16 * is_far, "panel": panel, "units": 16}
    changes: list[Config] = [{"prefetch": 16 - first["prefetch"]}, {"stack": 4}]
    return first | {"threads": device.units}, changes + [{"panel": each, "prefetch": 0} for each in panels]


def _on_gpu(pattern: Pattern, problem: Problem, device: DeviceInfo) -> tuple[Config, list[Config]]:
    """Fitted on Hopper. Blocks are small, since each stays until its warp with the longest rows has ended."""
    vectors, mean = ceil_div(problem.k, vector_of(problem, device)), pattern.nnz / max(pattern.rows, 1)
    is_product = problem.operation == "product"

    def shaped(lanes: int, unroll: int, stack: int = 1, block: int = 128) -> Config:
        lanes = min(lanes, ceil_pow2(vectors)) if device.capability or is_product else 1
        tiles = ceil_div(vectors, lanes * stack) if is_product else 1
        # The entries of a team, if the device were filled once.
        share = pattern.nnz * tiles * lanes / (device.units * _RESIDENT_THREADS)
        longest = min(9.7 * share**0.5, max(128, 4 * mean)) / (1 if is_product else 2)
        if pattern.rows > _WARPS_A_UNIT * device.units:
            # With rows enough for all warps, a usual one should not take a whole block.
            longest = max(longest, 2.4 * mean * lanes / WARP)
        sizes = {"depth": min(share / 4, max(64, mean / 4)), "longest": longest, "clustered": False}
        return {"lanes": lanes, "stack": stack, "unroll": unroll, "block": block, **sizes}

    if not is_product:
        # Few rows, or long ones, share more of V among the teams of a larger block.
        is_shared = pattern.rows <= _WARPS_A_UNIT * device.units or (mean >= _LONG_ROW and vectors >= WARP)
        first = shaped(8, 8 if vectors > 4 else 4, block=512 if is_shared else 128)
        return first, [
            {"block": 64},
            {"block": 256},
            {"block": 512},
            shaped(4, 4),
            shaped(2, 4),
            shaped(16, 16),
        ]
    # Long rows meet the same rows of x at about the same time, so narrow tiles stay in the L1 cache.
    is_wide = problem.dtype in HALVES or (vectors >= WARP and mean < _LONG_ROW)
    wide, narrow = shaped(WARP, 4, block=128 if problem.dtype in HALVES else 256), shaped(8, 8)
    others = [shaped(8, 2, 2, 256), shaped(WARP, 4, 2, 256), shaped(16, 8, block=256)]
    return wide if is_wide else narrow, [wide, narrow, *others, shaped(WARP, 4, block=1024), {"block": 64}]
