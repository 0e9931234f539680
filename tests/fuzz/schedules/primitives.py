"""Random legal schedules."""

from tilewright import te
from tilewright.ir.expr import post_order

THREADS = ["threadIdx.x", "threadIdx.y", "threadIdx.z"]


class Scheduler:
    def __init__(self, rng, program, gpu):
        self.rng, self.program, self.gpu = rng, program, gpu
        self.s = s = te.create_schedule([value.tensor.op for value in program.outputs])
        self.scans = scans = [stage.op for stage in s.stages if isinstance(stage.op, te.ScanOp)]
        self.returned = {s[op] for op in s.outputs}
        self.pinned = {s[t] for scan in scans for t in scan.input_tensors}
        self.widths = rng.choice([[8, 5, 3], [8, 5, 3], [32, 4, 2], [64, 3, 1]])
        for _ in range(rng.choice([0, 1, 1, 2, 3, 4])):
            stage = rng.choice([stage for stage in s.stages if isinstance(stage.op, te.ComputeOp)])
            rng.choice([self.cache_read, self.cache_write, self.rfactor, self.rfactor])(stage)
        self.order = list(post_order([s[op] for op in s.outputs], self.sources))
        for stage in reversed(self.order):
            if isinstance(stage.op, te.ComputeOp):
                self.arrange(stage)
            elif isinstance(stage.op, te.ScanOp) and self.chance(0.2):
                stage.split(stage.op.scan_axis, 3)

    def chance(self, share):
        return self.rng.random() < share

    def sources(self, stage):
        return [self.s[tensor] for tensor in stage.op.input_tensors]

    def readers(self, stage):
        direct = [other for other in self.order if stage in self.sources(other)]
        return {reader for other in direct for reader in (self.readers(other) if other.inlined else [other])}

    def ragged(self, stage):
        return bool(stage.op.fold) and not all(extent.fixed for extent in stage.op.fold.extents)

    def leaves(self, stage, role=None):
        return [leaf for leaf in stage.leaves if stage.kind(leaf) == "serial" and role in (None, leaf.role)]

    def cache_read(self, stage):
        if stage.op.input_tensors:
            self.s.cache_read(self.rng.choice(stage.op.input_tensors), "global", [stage.op])

    def cache_write(self, stage):
        steps = self.rng.choice([0, 0, 2])
        self.shuffle(stage, 0 if self.scans else steps)
        self.s.cache_write(list(stage.op.outputs), "global")

    def rfactor(self, stage):
        if stage.op.reduce_axis and not self.ragged(stage):
            self.shuffle(stage, self.rng.randint(0, 3))
            self.s.rfactor(
                stage.op,
                self.rng.choice(self.leaves(stage, "reduce")),
                self.rng.randint(0, len(stage.op.axis)),
            )

    def shuffle(self, stage, steps):
        rng = self.rng
        for _ in range(steps if stage.leaves else 0):
            place = rng.randrange(len(stage.leaves))
            leaf, pair = stage.leaves[place], stage.leaves[place : place + 2]
            action = rng.choice(["factor", "factor", "nparts", "fuse", "reorder"])
            if action in ("factor", "nparts"):
                stage.split(leaf, **{action: rng.choice([1, 2, 2, 3, 4, 4, 5, 8])})
            elif action == "fuse" and len(pair) == 2 and pair[0].role == pair[1].role:
                stage.fuse(*pair)
            elif action == "reorder" and not self.ragged(stage):
                stage.reorder(*rng.sample(stage.leaves, len(stage.leaves)))

    def path(self, stage):
        """The loops around a stage, as (stage, axis)."""
        if not stage.attachment:
            return []
        parent, axis = stage.attachment
        return self.path(parent) + [
            (parent, leaf) for leaf in parent.leaves[: parent.position_of(axis, "") + 1]
        ]

    def arrange(self, stage):
        rng = self.rng
        choice = "root" if stage in self.pinned else rng.choice(["root", "inline", "at", "at", "at"])
        if choice == "inline" and not stage.op.reduce_axis and stage not in self.returned:
            return stage.compute_inline()
        loops = [
            self.path(reader) + [(reader, leaf) for leaf in reader.leaves] for reader in self.readers(stage)
        ]
        sites = [site for site in loops[0] if all(site in other for other in loops)] if loops else []
        if choice == "at" and sites:
            stage.compute_at(*rng.choice(sites))
            if self.chance(0.5) and stage not in self.returned:
                stage.set_scope(rng.choice(["shared", "shared", "local"]))
            if self.chance(0.25) and stage.attachment[0].kind(stage.attachment[1]) == "serial":
                stage.double_buffer()
        if stage.op.axis and stage not in self.pinned | self.returned and self.chance(0.15):
            stage.storage_align(rng.choice(stage.op.axis), rng.choice([2, 4, 8]), rng.randint(0, 3))
        self.shuffle(stage, rng.randint(0, 4))
        spatial, reducing = self.leaves(stage, "spatial"), self.leaves(stage, "reduce")
        if reducing and not self.ragged(stage) and self.chance(0.25):
            # The order of a blocked product.
            stage.reorder(*spatial[:-2], reducing[0], *spatial[-2:-1], *reducing[1:], *spatial[-1:])
            if len(spatial) > self.gpu:
                stage.vectorize(spatial[-1])
        if self.gpu:
            self.bind(stage)
        return self.annotate(stage)

    def bind(self, stage):
        rng = self.rng
        path = self.path(stage)
        around = path + [
            (parent, axis) for parent, _ in path for axis in parent.leaves if axis.role == "reduce"
        ]
        in_kernel = any(
            "Idx" in parent.kind(axis) or parent.kind(axis) == "vthread" for parent, axis in around
        )
        own_kernel = not in_kernel and not (stage.attachment and stage.scope in ("shared", "local"))
        bound = False
        for name, widest in zip(THREADS, self.widths, strict=True):
            free = self.leaves(stage, "spatial" if self.ragged(stage) and name != THREADS[0] else None)
            if free and self.chance(0.55 if own_kernel or stage.scope == "shared" else 0.25):
                way, count = rng.choice(["factor", "nparts"]), rng.choice([widest, rng.randint(1, widest)])
                leaf = rng.choice(free)
                stage.bind(stage.split(leaf, **{way: count})[way == "factor"], te.thread_axis(name))
                bound = True
                if leaf.role == "reduce" and self.chance(0.3):
                    stage.set_store_predicate(te.thread_axis(name).var.equal(rng.randrange(count)))
        for name in rng.sample(["blockIdx.x", "blockIdx.y", "blockIdx.z"], 3) if own_kernel else []:
            if (free := self.leaves(stage, "spatial")) and (not bound or self.chance(0.5)):
                stage.bind(free[0] if self.chance(0.8) else rng.choice(free), te.thread_axis(name))
                bound = True

    def annotate(self, stage):
        rng = self.rng
        if (free := self.leaves(stage, "spatial")) and self.chance(0.2):
            stage.bind(stage.split(rng.choice(free), nparts=2)[0], te.thread_axis("vthread"))
        if (free := self.leaves(stage, "spatial")) and self.chance(0.45):
            leaf = free[-1] if self.chance(0.75) else rng.choice(free)
            stage.vectorize(stage.split(leaf, rng.choice([2, 4, 4, 8]))[1] if self.chance(0.6) else leaf)
        if not self.gpu and (free := self.leaves(stage, "spatial")) and self.chance(0.3):
            stage.parallel(rng.choice(free))
        if (free := self.leaves(stage)) and self.chance(0.2):
            stage.unroll(rng.choice(free))
        inputs = [
            t for t in stage.op.input_tensors if any(t is value.tensor for value in self.program.inputs)
        ]
        if inputs and stage.leaves and self.chance(0.1):
            stage.prefetch(rng.choice(inputs), rng.choice(stage.leaves), 1)
        if inputs and stage.attachment and stage.leaves and self.chance(0.1):
            stage.prefetch(rng.choice(inputs), rng.choice(stage.leaves), 1, along=stage.attachment[1])
        for leaf in stage.leaves if not stage.attachment and self.chance(0.5) else ():
            stage.pragma(leaf, "in_place")
        if stage.leaves and self.chance(0.1):
            stage.pragma(stage.leaves[0], "auto_unroll_max_step", 16)
            stage.pragma(stage.leaves[0], "unroll_explicit", self.chance(0.5))
