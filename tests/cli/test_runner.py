"""The loop that the tuning commands share, with jobs that tune nothing."""

import json

import pytest

import tilewright as tw
from tilewright.cli.batch.outputs import Outputs
from tilewright.cli.batch.runner import Job, run
from tilewright.report import search
from tilewright.tuning.records import Result


def job(name, error=None, interrupted=False):
    def tune():
        if error:
            raise error("it went wrong")
        return search.outcome(Result(None, (), 0, 0.0, interrupted, title=name))

    return Job(name, tune)


@pytest.mark.parametrize(
    ("second", "raised", "message", "finished"),
    [
        (job("b", tw.TuningError), tw.TuningError, "^1 of 3 things were not tuned$", ["a", "c"]),
        (job("b", tw.FileError), tw.InputError, "^1 of 3 things were not tuned$", ["a", "c"]),
        (job("b", interrupted=True), tw.TuningError, "^1 of 3 .*; run again to resume$", ["a", "b"]),
        (job("b", tw.DeviceError), tw.DeviceError, "^it went wrong$", ["a"]),
    ],
)
def test_whatever_finished_is_printed_and_written(second, raised, message, finished, tmp_path, capsys):
    outputs = Outputs(as_json=True, t4=tmp_path / "t4.json", report=None)
    with pytest.raises(raised, match=message):
        run([job("a"), second, job("c")], outputs, lambda records: {"results": records}, plural="things")
    assert [each["title"] for each in json.loads(capsys.readouterr().out)["results"]] == finished
    assert json.loads(outputs.t4.read_text())["metadata"]["kernel_name"] == "a"


def test_a_job_alone_fails_with_its_own_error_and_prints_nothing(capsys):
    with pytest.raises(tw.FileError, match="it went wrong"):
        run([job("a", tw.FileError)], Outputs(True, None, None), lambda records: records[0])
    assert capsys.readouterr() == ("", "")
