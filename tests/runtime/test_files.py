import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tilewright.core.errors import FileError, InputError
from tilewright.runtime import cache, files
from tilewright.runtime.files import check_outputs, read_text, read_toml, writing
from tilewright.tuning import store
from tilewright.tuning.store import transfer


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nest more than 16"),
        ("a = " + "[" * 17 + "]" * 17, "nest more than 16"),
        ("a = " + "{b = " * 5000 + "1" + "}" * 5000, "nest more than 16"),
        ("a." * 100_000 + "a = 1", "nest more than 16"),
        ("[" + '"a\\"" . \'b\' . ' * 20_000 + "c]", "nest more than 16"),
        ("a = " + "9" * 5000, "more than 64 bits"),
        ("a = [0x" + "f" * 5000 + "]", "more than 64 bits"),
        ("#" * 600_000, "longer than 524,288"),
        ("a = 1\nb = ", "not valid TOML"),
    ],
    ids=lambda text: text[:12],
)
def test_toml_past_a_limit_is_refused(tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(FileError, match=rf"a\.toml.*{cause}"):
        read_toml(tmp_path / "a.toml")


def test_ordinary_toml_is_within_the_limits(tmp_path):
    text = f"\ufeff# {'.' * 80}\r\na.b = {[0.5] * 100}\r\nc = 0xffffffffffffffff\r\n"
    (tmp_path / "a.toml").write_bytes(text.encode())
    assert read_toml(tmp_path / "a.toml") == {"a": {"b": [0.5] * 100}, "c": 2**64 - 1}


def test_a_pipe_is_read_only_if_something_writes_to_it(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Timer(0.05, pipe.write_text, ["a = 1"])
    writer.start()
    assert read_toml(pipe) == {"a": 1}
    writer.join()
    monkeypatch.setattr(files, "MAX_PIPE_WAIT_SECONDS", 0)
    with pytest.raises(FileError, match="no program is writing"):
        read_text(pipe)


@pytest.mark.parametrize(("path", "cause"), [("/dev/zero", "longer than"), ("a\0b", "null character")])
def test_what_is_no_file_is_refused(path, cause):
    with pytest.raises(InputError, match=cause):
        read_text(path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("output", ["input", "hard", "soft", "here/input", "here/new", "dangling"])
def test_no_name_of_an_input_or_of_another_output_is_an_output(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    Path("input").write_text("mine")
    os.link("input", "hard")
    for link, target in {"soft": "input", "here": ".", "dangling": "new"}.items():
        os.symlink(target, link)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"must be different files, and writing {output} would replace"):
        check_outputs([Path("input")], [Path("new"), Path(output)], "they")
    assert contents(tmp_path) == before


def test_checking_outputs_leaves_their_folder_as_it_was(tmp_path):
    (tmp_path / "old").write_text("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    before = contents(tmp_path)
    outputs = [tmp_path / name for name in ("old", "dangling", "new", os.devnull, os.devnull)]
    check_outputs([tmp_path], outputs, "they")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [("loop", "symbolic links"), (".", "a folder"), ("a/b", "No such"), ("a" * 300, "too long")],
)
def test_an_output_with_nowhere_to_go_is_refused(tmp_path, name, cause):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(FileError, match=cause):
        check_outputs([], [tmp_path / name], "they")
    with pytest.raises(FileError, match=cause), writing(tmp_path / name) as draft:
        draft.write_text("new")


@pytest.mark.parametrize(
    "name", ["cache/trials.sqlite", "cache/trials.sqlite-journal", "cache/binaries/a.bin", "hard", "soft/a"]
)
def test_nothing_is_written_over_stored_trials_and_binaries(own_cache, tmp_path, name):
    cache.keep(["key"], b"binary")
    transfer.export_store(own_cache / "the user's own file")
    os.link(store.path(), tmp_path / "hard")
    (tmp_path / "soft").symlink_to(own_cache / "binaries")
    before = contents(own_cache)
    with pytest.raises(FileError, match="keeps its own trials"):
        check_outputs([], [tmp_path / name], "they")
    with pytest.raises(FileError, match="keeps its own trials"):
        transfer.export_store(tmp_path / name)
    assert contents(own_cache) == before


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "old").write_text("mine")
    with suppress(KeyboardInterrupt), writing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {path: b"mine"}


def test_an_output_sent_to_standard_output_is_added_to_its_log(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    program = """
from tilewright.runtime.files import writing
print("before")
with writing("/dev/stdout") as draft:
    draft.write_text("output\\n")
print("after")
"""
    with log.open("a") as appending:
        subprocess.run([sys.executable, "-c", program], stdout=appending, check=True)
    assert log.read_text().split() == ["earlier", "before", "output", "after"]
