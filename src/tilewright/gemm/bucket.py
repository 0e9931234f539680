"""A case that is compiled and verified: all of most operators, and one part of those for a range of m."""

from dataclasses import replace

import numpy as np

from tilewright.gemm import reference
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Case
from tilewright.gemm.problem import Problem
from tilewright.runtime.device import Device
from tilewright.tuning.verify.passes import CheckedProgram


class Bucket:
    def __init__(self, problem: Problem, case: Case, device: Device) -> None:
        self.problem, self.case, self.device = problem, case, device
        self.launches = Engines(problem, device.info).of(case).launches(case)
        self._checked = CheckedProgram(device, self.launches, "gemm")
        self.program = self._checked.loaded
        self._checked.verify(problem, lambda: [each.flat for each in reference.checks(problem, 0)])

    def verify_at(self, m: int) -> None:
        """For fewer rows than it was made for."""
        if m < self.problem.m:
            smaller = replace(self.problem, m=m)
            self._checked.verify(
                (self.problem, m), lambda: [reference.check(smaller, np.random.default_rng(m)).flat]
            )
