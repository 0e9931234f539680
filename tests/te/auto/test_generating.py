import psutil
import pytest
from helpers.expressions import softmax
from helpers.support import H100

import tilewright as tw
from tilewright.te.auto.examples import problem_of
from tilewright.te.auto.generating import GeneratorPool
from tilewright.te.auto.task import ExpressionTask
from tilewright.tuning.measurement import idle


def test_another_process_lowers_to_the_same_source_and_serves_the_next_search():
    children = []
    for columns in 300, 5000:
        task = ExpressionTask(problem_of(softmax(999, columns), None), H100, 0, "f")
        pool, trace = GeneratorPool(task.problem, H100, "f", 3), task.trace(task.heuristic())
        assert pool.generate(trace).source == task.code(task.heuristic()).source
        pool.close()
        children.append({each.pid for each in psutil.Process().children()})
    assert children[1] <= children[0]
    with pytest.raises(tw.ScheduleError, match="has ended"):
        pool.generate(trace)
    idle.take("lowering 0").kill()
