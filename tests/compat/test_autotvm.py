import json
import re

import pytest
from helpers.scheduling import two_stages
from helpers.support import tilewright

import tilewright as tw
from tilewright.compat.tvm import autotvm, te
from tilewright.compat.tvm.autotvm.annotation import AnnotateEntity
from tilewright.compat.tvm.autotvm.space import Config

SCRIPT = """
import sys
import numpy as np
import tvm
from tvm import autotvm, te
from tvm.autotvm.tuner import XGBTuner

@autotvm.template("sums")
def sums(n, dtype):
    a, k = te.placeholder((n, n), dtype), te.reduce_axis((0, n))
    b = te.compute((n,), lambda i: te.sum(a[i, k], axis=k))
    s, cfg = te.create_schedule(b.op), autotvm.get_config()
    parts = cfg.define_split("rows", b.op.axis[0], num_outputs=2)
    cfg.define_reorder("order", [parts[1], k], policy="all")
    cfg.define_annotate("unroll", parts[1:], policy="try_unroll")
    _, inner = cfg["rows"].apply(s, b, b.op.axis[0])
    cfg["order"].apply(s, b, [inner, k])
    cfg["unroll"].apply(s, b, [inner])
    sums.chosen = [cfg["rows"].size, cfg["order"].perm, cfg["unroll"].anns]
    return s, [a, b]

task = autotvm.task.create("sums", args=(32, "float32"), target="llvm")
option = autotvm.measure_option(builder="local", runner=autotvm.LocalRunner(number=5))
for tuner in (autotvm.tuner.RandomTuner, XGBTuner):
    tuner(task).tune(n_trial=3, measure_option=option, callbacks=[autotvm.callback.log_to_file(sys.argv[1])])
with autotvm.apply_history_best(sys.argv[1]), tvm.target.Target("llvm"):
    f = tvm.build(*sums(32, "float32"))
f(tvm.nd.array(np.ones((32, 32), "float32")), b := tvm.nd.empty((32,)))
print(__import__("json").dumps([len(task.config_space), task.flop, sums.chosen, b.numpy().tolist()]))
"""


def test_a_script_tunes_logs_and_applies_the_best(tmp_path):
    (tmp_path / "s.py").write_text(SCRIPT)
    size, flop, chosen, sums = json.loads(tilewright("run-tvm", tmp_path / "s.py", tmp_path / "s.log").stdout)
    assert (size, flop, sums) == (6 * 2 * 2, 32 * 32, [32] * 32)
    records = [json.loads(line) for line in (tmp_path / "s.log").read_text().splitlines()]
    assert len(records) == 6
    assert chosen == [value for *_, value in min(records, key=lambda r: r["result"][0])["config"]["entity"]]


@autotvm.template("knobs")
def knobs(n, options=()):
    cfg = autotvm.get_config()
    cfg.define_split("tile", n, **dict(options))
    return te.create_schedule(te.compute((n,), lambda i: i).op), cfg["tile"].size


@pytest.mark.parametrize(
    ("options", "inner"),
    [
        ({}, [1, 2, 3, 4, 6, 12]),
        ({"policy": "power2"}, [1, 2, 4, 8]),
        ({"policy": "verbose", "max_factor": 8}, [1, 2, 3, 4, 6, 8]),
        ({"policy": "power2", "no_tail": True}, [1, 2, 4]),
        ({"filter": lambda each: each.size[-1] > 4}, [6, 12]),
        ({"policy": "candidate", "candidate": [[-1, 5]]}, [5]),
    ],
)
def test_split_policies(options, inner):
    space = autotvm.task.create("knobs", (12, options), "llvm").config_space
    assert [space.get(index)["tile"].size for index in range(len(space))] == [[-1, size] for size in inner]


def test_outside_a_template_each_knob_has_its_first_value():
    for values in [2, 4], [8, 16]:
        autotvm.get_config().define_knob("width", values)
        assert autotvm.get_config()["width"].val == values[0]
    assert autotvm.get_config().is_fallback


@pytest.mark.parametrize(
    ("count", "policy", "choices"),
    [
        (2, "try_vec", ["none none", "none vec", "vec none"]),
        (1, "try_unroll_vec", ["none", "unroll", "vec"]),
        (2, "unroll", ["unroll unroll"]),
        (5, "bind_gpu", ["fuse blockIdx.y blockIdx.x threadIdx.y threadIdx.x"]),
        (3, "bind_gpu_virtual", ["blockIdx.x vthread threadIdx.x"]),
        (3, "locate_cache", ["0 1", "0 2", "1 2"]),
    ],
)
def test_annotation_policies(count, policy, choices):
    (cfg := Config()).define_annotate("marks", [cfg.axis(4)] * count, policy, num_anchor=2)
    assert [" ".join(map(str, each.anns)) for each in cfg.space_map["marks"]] == choices


def test_annotations_reach_the_loops():
    def lowered(anns, cached=False, **options):
        s, A, B, C = two_stages(4, 8)
        AnnotateEntity(anns).apply(s, C, C.op.axis, source=[[B]] if cached else None, **options)
        return str(tw.lower(s, [A, C]))

    assert re.search(r"i in unrolled\(4\):\s+for j in vectorized\(8\)", lowered(["unroll", "vec"]))
    assert re.search(r"blockIdx.x.*32", lowered(["fuse", "blockIdx.x"]))
    assert lowered([0], cached=True).count("range(4)") == 1
    for limit in {"max_unroll": 2}, {"vec_size": [4]}:
        with pytest.raises(tw.ScheduleError, match="a loop of"):
            lowered(["unroll", "vec"], axis_lens=[4, 8], **limit)
    with pytest.raises(tw.InputError, match="try_all"):
        Config().define_annotate("marks", [], "try_all")


def line(target, n, size, cost, error=0):
    config = {"index": 3, "code_hash": None, "entity": [["tile", "sp", [-1, size]]]}
    return json.dumps(
        {"input": [target, "knobs", [n], {}], "config": config, "result": [[cost], error, 1, 2]}
    )


def test_a_log_of_tvms_gives_its_fastest_success_for_that_target_and_those_arguments(tmp_path, caplog):
    lines = [line("llvm", 12, 1, float("nan"))]
    lines += [line("llvm -keys=cpu ", 12, 2, 3.0), line("llvm", 12, 4, 2.0), line("llvm", 12, 6, 0.1, 4), ""]
    lines += [line("cuda", 12, 3, 0.1), line("metal", 12, 3, 0.1), line("llvm", 24, 8, 0.1), '{"input": ["ll']
    (log := tmp_path / "a.log").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    with autotvm.apply_history_best(log):
        assert [knobs(n)[1] for n in (12, 24, 36)] == [[-1, 4], [-1, 8], [-1, 1]]
    assert "line 9" in caplog.text
    assert "No log has knobs(36,)" in caplog.text
    with pytest.raises(tw.FileError, match="No such file"):
        autotvm.apply_history_best(tmp_path / "absent.log")


def test_a_log_is_read_within_limits(tmp_path, monkeypatch):
    (log := tmp_path / "a.log").write_text(
        "\n".join(["[" * 9999, line("llvm", 1, 1, 10**400), line("llvm", 1, 1, 2)])
    )
    assert [result.costs for _, result in autotvm.record.load_from_file(log)] == [(2.0,)]
    with pytest.raises(tw.FileError, match="line 1 has more than 65,536"):
        autotvm.record.load_from_file("/dev/zero")
    monkeypatch.setattr(autotvm.record, "MAX_LINES", 2)
    with pytest.raises(tw.FileError, match="more than 2 lines"):
        autotvm.record.load_from_file(log)


def test_pick_best_keeps_the_records_of_its_output_that_it_cannot_compare(tmp_path):
    others = [line("metal", 12, 3, 0.1), line("llvm", 24, 3, 0.1).replace('"sp"', '"new"')]
    (best := tmp_path / "best.log").write_text("\n".join([line("llvm", 12, 2, 3.0), *others]))
    (tmp_path / "new.log").write_text(line("llvm", 12, 4, 2.0))
    autotvm.record.pick_best(tmp_path / "new.log", best)
    first, *rest = best.read_text().splitlines()
    assert (json.loads(first)["result"][0], rest) == ([2.0], others)
