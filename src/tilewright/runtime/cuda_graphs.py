"""Making CUDA graphs from work that is queued on a stream. The device must be current."""

from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from tilewright.core.program import Buffer, Kernel, Launch
from tilewright.runtime.cuda_launch import check
from tilewright.runtime.device import Work
from tilewright.runtime.sources import PRELUDES, read_kernel

RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def repeated(stream: int, work: Work, repeats: int) -> Any:
    """An executable graph of so many runs of the work."""
    check(cu.cuStreamBeginCapture(stream, RELAXED))
    try:
        for _ in range(repeats):
            work(stream)
    finally:
        captured = cu.cuStreamEndCapture(stream)
    graph = check(cu.cuGraphInstantiate(check(captured), 0))
    check(cu.cuGraphDestroy(captured[1]))
    return graph


class _Source:
    """The graph that a loop was made from. It owns the condition, so it is kept as long as the loop."""

    def __init__(self, device: Any) -> None:
        self.graph = check(cu.cuGraphCreate(0))
        device.release_with(self, cu.cuGraphDestroy, self.graph)


@cache
def _repeat(device: Any) -> tuple[Kernel, object]:
    """The kernel that ends each round, and its module, which stays loaded for all later loops."""
    kernel = read_kernel(PRELUDES / "repeat.cu", "repeat", "QPPQ", {})
    return kernel, device.function(kernel)[1]


def looped(device: Any, stream: int, work: Work, flag: Buffer, seconds: float) -> tuple[Any, object]:
    """An executable graph as `Device.as_loop` describes it, and what else it needs kept alive."""
    source, context = _Source(device), check(cu.cuCtxGetCurrent())
    graph = source.graph
    handle = check(cu.cuGraphConditionalHandleCreate(graph, context, 1, cu.CU_GRAPH_COND_ASSIGN_DEFAULT))
    node = cu.CUgraphNodeParams()
    node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    node.conditional.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
    node.conditional.handle, node.conditional.size, node.conditional.ctx = handle, 1, context
    # CUDA 13 has given this version the plain name.
    check(getattr(cu, "cuGraphAddNode_v2", cu.cuGraphAddNode)(graph, None, None, 0, node))
    kernel, _ = _repeat(device)
    test = device.prepare([Launch(kernel, (int(handle), flag, device.zeros(8), int(1e9 * seconds)))])
    check(cu.cuStreamBeginCaptureToGraph(stream, node.conditional.phGraph_out[0], None, None, 0, RELAXED))
    try:
        work(stream)
        test(stream)
    finally:
        captured = cu.cuStreamEndCapture(stream)
    check(captured)
    return check(cu.cuGraphInstantiate(graph, 0)), (test, source)
