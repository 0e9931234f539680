import os
import threading

import pytest

from tilewright.errors import FileError, InputError
from tilewright.runtime import files
from tilewright.runtime.files import read_text, read_toml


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
