"""Tests that run side by side disturb each other's timing. Only those about noise take note of that."""

import math

from tilewright.baselines import timing
from tilewright.report import ratios
from tilewright.tuning import search


def hide_noise(assign=setattr):
    assign(search, "_mostly_disturbed", lambda trials: False)
    assign(timing, "DISTURBED_SHARE", 1.0)
    assign(ratios, "MAX_SPREAD", math.inf)
