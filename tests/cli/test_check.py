import json
import re
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
from helpers.checking import kernel, need_compiler, script, write
from helpers.support import ROOT, tilewright

BROKEN = kernel("#if defined A && N > 2\nx[0] = x[1] + limit; /* <\x01&> */\n#endif\n#if 0\n#endif")


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "a b" / "good.c", kernel("#ifdef A\nx[0] = 1;\n#endif"))
    return write(tmp_path / "a b" / "bad.c", BROKEN).parent


def test_the_manuals_example(monkeypatch):
    need_compiler("clang")
    monkeypatch.chdir(ROOT / "examples" / "variants")
    shown = re.search(r"check \.\n(.*?) \.\.\. ", (ROOT / "docs" / "variants.md").read_text(), re.DOTALL)[1]
    said, shown = (
        re.sub(r"clang [\d.]+", "", text).split()
        for text in (tilewright("check", ".", status=1).stdout, shown)
    )
    assert said[: len(shown)] == shown


def test_json_and_junit(folder, tmp_path):
    done = tilewright("check", folder, "--json", "--junit", tmp_path / "out.xml", status=1)
    record = json.loads(done.stdout)
    assert (record["variants"], record["compiled"]) == (6, 4)
    (failure,) = record["failures"]
    expected = {"file": str(folder / "bad.c"), "line": 3, "macros": {"A": "1", "N": "3"}, "count": 1}
    assert expected.items() <= failure.items()
    assert record["unreached"] == [
        {"file": failure["file"], "line": 5, "directive": "#if 0", "reason": "dead"}
    ]
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert failure["command"] in suite.find("testcase/failure").text


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--list"]])
def test_names_in_rules_that_no_file_has_are_reported(options, folder):
    settings = (
        'define.limit = 4\nprofiles.half.T = "short"\nrequires.A = ["N > 2", "limit", "half", "RELU_6"]'
    )
    write(folder / "tilewright.toml", settings + '\nexcludes = [["A", "defined(größe) || __GNUC__"]]')
    for _ in "computed", "recalled":
        assert "has these macros: RELU_6, größe\n" in tilewright("check", folder, *options).stdout
    record = json.loads(tilewright("check", folder / "good.c", "--json", *options).stdout)
    assert record["unknown_in_rules"] == ["N", "RELU_6", "größe"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", [["-Dlimit=4"], ["-U", "A"], ["--skip", "b*.c"], ["--exact", "-DN=3"]])
def test_success_exits_with_0(options, folder):
    assert tilewright("check", folder, *options).stdout.endswith("No failures\n")


def test_list_shows_the_plan_and_finds_nothing(folder):
    assert (
        "4 variants, exhaustive\n    A: unset, 1\n    N: 2, 3\n"
        in tilewright("check", folder, "--list").stdout
    )


def test_a_sample_is_called_one(folder):
    assert "past the cap" in tilewright("check", folder, "--cap", 1, status=1).stdout


@pytest.mark.slow
def test_init_writes_lines_that_work_and_replaces_nothing(folder):
    write(folder / "bad.c", BROKEN.replace("limit", "TILE"))
    assert "TILE = 1" in tilewright("check", folder, status=1).stdout
    tilewright("check", folder, "--init")
    config = folder / "tilewright.toml"
    for text in config.read_text(), re.sub(r"(?m)^# (?=values)", "", config.read_text()):
        write(config, text)
        assert json.loads(tilewright("check", folder, "--json").stdout)["variants"] == 6
    assert "there already" in tilewright("check", folder, "--init", status=2).stderr
    assert config.read_text() == text


@pytest.mark.slow
def test_init_keeps_the_options_that_it_was_given(folder):
    write(folder / "worse.c", "not C")
    tilewright("check", folder, "--init", "-Dlimit=4", "-UN", "--skip", "w*", "--timeout", 9)
    assert json.loads(tilewright("check", folder, "--json").stdout)["variants"] == 4


def test_sarif_has_each_finding_at_its_line_from_the_top_of_the_repository(folder, tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(folder)
    tilewright("check", ".", "--sarif", "out.sarif", status=1)
    log = json.loads((folder / "out.sarif").read_text())
    (run,) = log["runs"]
    (result,) = run["results"]
    assert (log["version"], result["level"]) == ("2.1.0", "error")
    assert result["ruleId"] in {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20b/bad.c", "uriBaseId": "ROOT"},
        "region": {"startLine": 3},
    }
    assert run["originalUriBaseIds"]["ROOT"]["uri"] == tmp_path.as_uri() + "/"
    assert "A=1, N=3" in result["message"]["text"]
    assert r"x\[0\] = x\[1\]" in result["message"]["text"]


@pytest.mark.slow
def test_every_kind_of_report_tells_of_a_branch_that_was_missed(tmp_path):
    path = write(tmp_path / "k.c", kernel("#if N * N % 1000003 == 777 && N > 5000\nx[0] = 1;\n#endif"))
    outputs = {option: tmp_path / f"out.{option[2:]}" for option in ("--junit", "--sarif", "--report")}
    said = tilewright("check", path, *(each for pair in outputs.items() for each in pair), status=1).stdout
    assert said.endswith("No failures; 1 file not fully checked\n")
    assert all("values were found that reach" in output.read_text() for output in outputs.values())


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--skip", "*"], "every file is skipped"),
        (["absent.c"], "no such file"),
        (["--compiler", "msvc"], "unknown compiler"),
        (["--config", "absent.toml"], "absent.toml"),
        (["-D", "1X"], "not a macro's name"),
    ],
)
def test_bad_input_exits_with_2(options, message, folder):
    assert message in tilewright("check", folder, *options, status=2).stderr


def test_a_file_that_could_not_be_checked_fails_the_check(folder):
    write(folder / "bad.c", b" " * (17 << 20))
    assert "larger than 16 MiB" in tilewright("check", folder, status=1).stdout
    assert "nothing could be checked" in tilewright("check", folder / "bad.c", status=2).stderr


@pytest.mark.parametrize("option", ["--junit", "--sarif", "--report"])
def test_an_output_never_replaces_a_source_in_the_folder(option, folder):
    tilewright("check", folder, option, folder / "bad.c", status=2)
    assert (folder / "bad.c").read_text() == BROKEN


def test_ctrl_c_ends_the_compilers_too(folder, tmp_path, monkeypatch):
    text = f'#!/bin/sh\ncase "$*" in *-DA=1*) touch "{tmp_path}/began"; exec sleep 600;; esac\nexec cc "$@"\n'
    monkeypatch.setenv("CC", str(script(tmp_path / "slow", text)))
    # A shell's background job, which the tests may be, starts with the signal ignored.
    start = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "runpy.run_module('tilewright', run_name='__main__')"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", start, "check", folder], stderr=subprocess.PIPE, text=True
    )
    while not (tmp_path / "began").exists() and process.poll() is None:
        time.sleep(0.05)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=20)[1]
    assert process.returncode == 130
    assert all(child.status() == "zombie" for child in psutil.wait_procs(children, timeout=1)[1])
