"""One seed's program and schedule, and running it everywhere."""

import random
import re
import traceback

import numpy as np

import tilewright as tw
from fuzz.schedules.primitives import Scheduler
from fuzz.schedules.programs import Program
from tilewright.codegen.limits import Limits
from tilewright.codegen.simt import simt_plan
from tilewright.ir.arithmetic import evaluate
from tilewright.ir.expr import Var
from tilewright.ir.interpreter import interpret
from tilewright.ir.stmt import For, parts

# Refusals that are simpler to run into than to plan around.
LIMITS = re.compile(
    "is not constant|bytes of (shared|local) memory|miss a barrier|the same iteration "
    "computes|outside the kernel"
    "|cannot return|needs each step|cannot prefetch|range depends on data|none of its axes is bound"
)
# A site can miss some reads: those of a loop's own range, or those that a reduction across threads moves.
MOVED = "is also read outside that loop"
# Stages deep inside others can be computed again so often that the interpreter would take minutes.
MAX_STEPS = 30_000
MAX_DRAWS = 30


class Case:
    def __init__(self, seed, gpu):
        self.seed, rng = seed, random.Random(f"{seed} {gpu}")
        self.draws = next((count for count in range(1, MAX_DRAWS + 1) if self._draw(rng, gpu)), None)
        """How many were drawn before one was accepted, that one included."""
        assert self.draws, f"seed {seed}: {MAX_DRAWS} schedules in a row were refused"

    def _draw(self, rng, gpu):
        self.program = program = Program(rng)
        self.values = program.inputs + program.outputs
        schedule = Scheduler(rng, program, gpu).s
        try:
            self.lowered = tw.lower(schedule, [value.tensor for value in self.values])
            for error in self.lowered.build_errors:
                raise tw.ScheduleError(error)
            if gpu:
                simt_plan(self.lowered.function, Limits("opencl", shared_bytes=32 << 10))
        except tw.ScheduleError as error:
            if LIMITS.search(str(error)) or ((gpu or program.ragged) and MOVED in str(error)):
                return False
            raise
        shapes = [
            pair for v in program.inputs for pair in zip(v.tensor.buffer.shape, v.array.shape, strict=True)
        ]
        self.sizes = {size: extent for size, extent in shapes if isinstance(size, Var)}
        return self._steps(self.lowered.function.body) <= MAX_STEPS

    def _steps(self, stmt):
        steps = max(sum(map(self._steps, parts(stmt))), 1)
        if isinstance(stmt, For):
            steps *= evaluate(stmt.extent, self.sizes) if stmt.extent.fixed else 10
        return steps

    def _interpret(self, *arrays):
        function = self.lowered.function
        interpret(function.body, dict(zip(function.parameters, arrays, strict=True)), self.sizes)

    def check(self, where):
        """Runs it, and then again with each array of indices spoiled in one place."""
        function = self._interpret if where == "interpreter" else tw.build(self.lowered, target=where)
        self._compare(function, where)
        for spoiled in self.program.indices:
            try:
                # If no output needs that index, it need not be read.
                self._compare(function, where, spoiled)
            except tw.InputError as error:
                if "reads out of bounds" not in str(error):
                    raise

    def _compare(self, function, where, spoiled=None):
        inputs = [value.array.copy() for value in self.program.inputs]
        outputs = [np.full_like(value.array, 99) for value in self.program.outputs]
        for value, array in zip(self.program.inputs, inputs, strict=True):
            if value is spoiled:
                array[self.seed % len(array)] = 2**30
        function(*inputs, *outputs)
        for value, array in zip(self.values, inputs + outputs, strict=True):
            if value is not spoiled:
                message = f"seed {self.seed} on {where}:\n{self.lowered}"
                np.testing.assert_array_equal(array, value.array, message)


def failures(places, seed):
    """Each seed is one CPU schedule and one GPU schedule. The interpreter runs both."""
    found = []
    for gpu in False, True:
        case = None
        for where in places:
            if where == "interpreter" or (where != "cpu") == gpu:
                try:
                    case = case or Case(seed, gpu)
                    case.check(where)
                except Exception:
                    lines = traceback.format_exc().strip().splitlines()
                    found.append(f"seed {seed}, gpu={gpu}, {where}: {' | '.join(lines[-3:])[:400]}")
                    break
    return found
