"""Rows on a GPU. A block has `rows` rows, and `threads` threads share each of them, a vector at a time.

With `kept`, a tensor that several stages read along the row is loaded once, into the threads' registers.
A row that is too long for those of one block is shared by the `blocks` of a cluster.
"""

import math

from tilewright.core.integers import ceil_div
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Node, Rows
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import loads_of, plain_axes
from tilewright.te.auto.sketches.gpu import WARP, GpuModel
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.sketches.rows import RowSketch, inner_axes, inner_extents
from tilewright.te.auto.sketches.sketch import overlapped
from tilewright.te.auto.trace import Name, Recorder
from tilewright.tuning.space import Config

_MAX_KEPT_WORDS, _UNROLL, _BRANCHING_COST = 96, 8, 10
# With so many bytes of loads in flight on each multiprocessor, the memory runs at half its speed.
_HALF_SPEED_BYTES = 6 << 10
_L1_BYTES, _MAX_BLOCK_ROW = 128 << 10, 16 << 10


class GpuRows(RowSketch):
    def __init__(self, group: Rows, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(group, problem, device)
        self._model = GpuModel(device)
        self._streamed = {
            node: self._along_row(node, read) for node, read in zip(self.nodes, self.read, strict=True)
        }
        readers: dict[ir.Buffer, list[Node]] = {}
        for node, buffers in self._streamed.items():
            for buffer in buffers:
                readers.setdefault(buffer, []).append(node)
        self._keepable = {
            buffer: nodes
            for buffer, nodes in readers.items()
            if len(nodes) > 1 and all(ir.constant(extent) for node in nodes for extent in inner_extents(node))
            if len({self._streamed[node][buffer] for node in nodes}) == 1
        }
        self._passes = [
            len(nodes)
            for buffer, nodes in readers.items()
            if problem.count(buffer) >= self.rows * self.length
        ]
        powers = [1 << power for power in range(device.block_threads.bit_length())]
        lengths = [self.lengths[node] for node in self.nodes if inner_axes(node)]
        even = [each for each in range(96, device.block_threads, WARP) if self.length % each == 0]
        is_long = self._keepable and self.length > _MAX_BLOCK_ROW
        self.parameters = {
            "threads": [1]
            if self.is_ordered
            else sorted({*(e for e in powers if e < 2 * self.length), *even}),
            "rows": [each for each in powers if each < 2 * self.rows and each <= 256],
            "vector": [
                each
                for each in (1, 2, 4, 8)
                if each == 1
                or self.is_across
                or (each * self.itemsize <= 16 and not math.gcd(*lengths) % each)
            ],
            "unroll": [1, 2, 4, _UNROLL],
            "kept": [False, True] if self._keepable else [False],
            "blocks": [each for each in powers if each <= (device.cluster_blocks if is_long else 1)],
        }

    def starts(self) -> list[Config]:
        threads = max(
            each for each in self.parameters["threads"] if each <= min(512, max(self.length // 16, 1))
        )
        kept = {name: self.parameters[name][-1] for name in ("vector", "kept", "blocks")}
        return [{}, kept | {"threads": threads}]

    def _along_row(self, node: Node, buffers: dict[ir.Buffer, None]) -> dict[ir.Buffer, tuple[int, ...]]:
        """The tensors that the node reads straight along its row.

        Each dimension is 0 if it runs along the row, -1 if it has one element, or else names a row's axis.
        """
        inner, found = inner_axes(node), {}
        starts = {axis.node: start for axis, start, _ in node.op.ranges}
        for buffer in buffers if inner and all(starts[axis.node] is ir.ZERO for axis in inner) else ():
            [load, *others] = [each for each in loads_of(node.op) if each.buffer is buffer]
            axes = plain_axes(load, [*inner, *node.shared_axes])
            along = [
                (a, size)
                for a, size in zip(axes, buffer.shape, strict=True)
                if a is not None and a in set(inner)
            ]
            is_plain = all(
                a is not None or size is ir.ONE for a, size in zip(axes, buffer.shape, strict=True)
            )
            if (
                not others
                and is_plain
                and [(id(a), s) for a, s in along] == [*zip(map(id, inner), inner_extents(node), strict=True)]
            ):
                found[buffer] = tuple(
                    -1 if a is None else id(node.shared_axes[a]) if a in node.shared_axes else 0 for a in axes
                )
        return found

    def _seconds(self, config: Config) -> float:
        model, threads, rows, vector = self._model, config["threads"], config["rows"], config["vector"]
        cluster, block, is_kept = config["blocks"], threads * rows, config["kept"]
        turns = ceil_div(self.length, cluster * threads * vector)
        words = is_kept * turns * vector * sum(max(ITEM_BYTES[each.dtype] / 4, 1) for each in self._keepable)
        unroll = turns if is_kept else config["unroll"]
        registers = 24 + (1.3 * words or unroll * vector)
        refusals = (
            block > self.device.block_threads or (threads > 1 and block > WARP and block % WARP),
            words > _MAX_KEPT_WORDS or registers * block > model.registers,
            config["unroll"] > (1 if is_kept else turns),
            cluster > 1 and (rows > 1 or not is_kept or turns < 2),
        )
        if any(refusals):
            return math.inf
        blocks = ceil_div(self.rows, rows) * cluster
        resident, waves = (
            model.resident_blocks(block, registers, 0, blocks),
            ceil_div(blocks, self.device.units),
        )

        # Loads of later turns are not issued ahead of a function's branches, such as a division's.
        ahead = unroll if is_kept or max(self.costs.values()) < _BRANCHING_COST else 1
        in_flight = resident * block * min(ahead * vector, 16) * self.itemsize * 2 / (1 + len(self.nodes))
        filled = blocks / (waves * self.device.units) * (1 - 0.2 * resident / waves / (1 + resident))
        if len(self.nodes) > 1:
            # Blocks that take turns at loading and at reducing hide each other's pauses.
            filled /= 1 + 0.3 / resident + block / 8192 + words / 1000 + 2 / block + 0.04 * (cluster > 1)
        nbytes = self._traffic(config, resident) * (1 + _HALF_SPEED_BYTES / in_flight) / filled
        return overlapped(
            self.device.rough_seconds(nbytes),
            model.seconds(waves * ceil_div(block, WARP) * self._instructions(config, unroll) / 4),
            model.seconds(ceil_div(waves, resident) * model.latency * (1 + turns / unroll * len(self.nodes))),
        )

    def _instructions(self, config: Config, unroll: int) -> float:
        """Of one thread. Across rows its partial result is merged through memory, which mostly waits."""
        threads, vector, total = config["threads"], config["vector"], 30.0
        for node, cost in self.costs.items():
            turns = ceil_div(self.lengths[node], config["blocks"] * threads * vector)
            total += turns * (vector * cost + 2 + 4 / unroll)
            if node.op.fold and threads > 1:
                total += math.log2(threads) * (12 * cost if self.is_across else 6) + 30 * (threads > WARP)
        return total

    def _traffic(self, config: Config, resident: int) -> float:
        """The bytes to and from memory, with those of a row that has left the caches before its next pass."""
        nbytes, row_bytes = float(self.nbytes), self.length * self.itemsize
        if not config["kept"]:
            at_work = resident * config["rows"] * row_bytes
            is_in_cache = 2 * at_work * self.device.units < self.device.cache_bytes
            missed = 0.1 if at_work < _L1_BYTES else 0.3 if is_in_cache else 1
            nbytes += missed * sum(count - 1 for count in self._passes) * self.rows * row_bytes
        along = min(config["threads"], WARP) * config["vector"]
        neighbours, whole = (min(config["rows"], WARP), self.rows) if self.is_across else (along, self.length)
        return nbytes if neighbours >= whole else nbytes * (1 + 16 / (neighbours * self.itemsize))

    def apply(self, recorder: Recorder, config: Config) -> None:
        root, stages = self.stages(recorder)
        row_thread, thread = (
            ("threadIdx.x", "threadIdx.y") if self.is_across else ("threadIdx.y", "threadIdx.x")
        )
        kept = self._keepable if config["kept"] else {}
        copies = {}
        for buffer, (first, *others) in kept.items():
            readers = (stages[node] for node in others)
            copy = stages[first].cache_read(recorder.tensor(buffer), len(buffer.shape), "thread", *readers)
            roles = self._streamed[first][buffer]
            copies[copy] = [loop for loop, role in zip(copy.spatial, roles, strict=True) if role == 0]

        outer, along = self.row_loops(root)
        root.reorder(*outer, *along)
        block, row = root.tile(root.fuse(outer, "row"), "block", thread=config["rows"])
        assert block
        root.bind(block, "blockIdx.x")
        root.bind(row, row_thread)
        if config["blocks"] > 1:
            root.call("pragma", block, "cluster")
        for node, loops in stages.items():
            if loops is not root:
                loops.compute_at(root, row or block)
                loops.call("set_scope", "local")
            if not inner_axes(node):
                continue
            vectors = [
                b
                for b, roles in self._streamed[node].items()
                if (self.is_across or roles[-1] == 0) and b not in kept
            ]
            if not node.op.fold or config["vector"] == 1 or len(loops.reduce) > 1:
                vectors = []
            loaded = [loops.cache_read(recorder.tensor(b), len(b.shape), "local") for b in vectors]
            turn = self._spread(loops, self.loops_along(node, loops), config, thread, bool(node.op.fold))
            for each in loaded:
                each.compute_at(loops, turn)
                each.each(
                    "unroll" if self.is_across else "vectorize", each.spatial[0 if self.is_across else -1 :]
                )
        for copy, inner in copies.items():
            copy.compute_at(root, row or block)
            copy.reorder(*(loop for loop in copy.spatial if loop not in inner), *inner)
            self._spread(copy, inner, config, thread, False)

    @staticmethod
    def _spread(
        loops: Loops, along: list[Name], config: Config, thread_axis: str, is_reduction: bool
    ) -> Name:
        """Deals a row's vectors to the threads in turn. Returns the innermost loop around a vector."""
        sizes = {
            "turn": config["unroll"],
            "block": config["blocks"],
            "thread": config["threads"],
            "lane": config["vector"],
        }
        step, turn, block, thread, lane = loops.tile(loops.fuse(along, "column"), "step", **sizes)
        assert step
        loops.reorder(block, thread, step, turn, lane)
        loops.bind(block, "threadIdx.z")
        loops.bind(thread, thread_axis)
        loops.each("unroll", [step if config["kept"] else turn])
        loops.each("unroll" if is_reduction else "vectorize", [lane])
        if turn:
            loops.call("pragma", turn, "partition")
        return turn or step
