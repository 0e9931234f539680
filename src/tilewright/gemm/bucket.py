"""A case that is compiled and verified: all of most operators, and one part of those for a range of m."""

from dataclasses import replace

import numpy as np

from tilewright.gemm import reference
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Case
from tilewright.gemm.problem import KernelArguments, Problem
from tilewright.runtime.device import Device
from tilewright.tuning.verify import Verifier


class Bucket:
    def __init__(self, problem: Problem, case: Case, device: Device) -> None:
        self.problem, self.case, self.device = problem, case, device
        self.launches = Engines(problem, device.info).of(case).launches(case)
        self.program = device.prepare(self.launches)
        self._verify(reference.checks(problem, 0))

    def verify_at(self, m: int) -> None:
        """For fewer rows than it was made for."""
        if m < self.problem.m:
            self._verify([reference.check(replace(self.problem, m=m), np.random.default_rng(m))])

    def _verify(self, checks: list[KernelArguments]) -> None:
        Verifier(self.device, checks).run(self.program, checks)
