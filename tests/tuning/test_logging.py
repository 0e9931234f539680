import logging
import re

from helpers.support import python
from helpers.toy import Toy, run


def test_a_search_logs_its_trials_its_workers_and_what_they_compile(own_cache, caplog):
    caplog.set_level(logging.DEBUG, "tilewright")
    run(Toy(faults=["none", "segfault", "wrong"]))
    info = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    patterns = [
        "searching toy on cpu",
        r"started worker process \d+",
        r"trial 1, fault=none, delay=20: ok: [\d.]+ [um]s",
        "lost a worker process during measure: Segmentation fault",
        "trial 2, fault=segfault, delay=20: crash",
        r"started worker process \d+",
        "trial 3, fault=wrong, delay=20: wrong: element 6",
        "search ended after .* 3 trials",
    ]
    for pattern, message in zip(patterns, info, strict=True):
        assert re.match(pattern, message)
    assert caplog.text.count("cache miss: built twice in") == 3
    assert "cache hit: twice" in caplog.text


def test_the_reuse_of_stored_trials_is_logged(caplog):
    task = Toy(delays=[20, 30])
    run(task, trials=1)
    caplog.set_level(logging.INFO, "tilewright")
    run(task)
    assert "carrying on from 1 stored trial" in caplog.messages
    run(task)
    assert "reusing a finished search of 2 stored trials" in caplog.messages


def test_nothing_is_printed_unless_the_user_asks():
    script = (
        "import logging; from helpers.toy import Toy, run; run(Toy(faults=['segfault', 'none']));"
        "logging.getLogger('tilewright.any').error('not even this')"
    )
    child = python(script)
    assert child.communicate() == ("", "")
    assert child.returncode == 0
