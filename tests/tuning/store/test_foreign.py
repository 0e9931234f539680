import shutil
import sqlite3
from contextlib import closing

import pytest
from helpers.support import FIXTURES

import tilewright as tw
from tilewright.tuning import store
from tilewright.tuning.store import foreign
from tilewright.tuning.store.transfer import import_store

ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT max(x) FROM c"
LAST = "WHERE rowid = (SELECT max(rowid) FROM trials)"
EDITS = {
    "view": (f"DROP TABLE trials; CREATE VIEW trials AS {ENDLESS}", "tables are not those"),
    "trigger": (f"CREATE TRIGGER t AFTER UPDATE ON trials BEGIN {ENDLESS}; END", "tables are not those"),
    "generated": ("ALTER TABLE trials ADD COLUMN x AS (zeroblob(900000000))", "tables are not those"),
    "many views": ("".join(f"CREATE VIEW v{i} AS SELECT 1;" for i in range(1000)), "is not from"),
    "long text": (f"UPDATE trials SET detail = hex(zeroblob(3000000)) {LAST}", "too big"),
    "long config": (f"UPDATE trials SET config = hex(zeroblob(40000)) {LAST}", "65,536 characters"),
    "blob": ("UPDATE problems SET title = x'00'", "title of its problems"),
    "key": ("UPDATE problems SET device = 'other'", "another's key"),
    "infinite": ("UPDATE trials SET time = 9e999", "negative or infinite"),
    "table": (f"""UPDATE trials SET config = '{{"a": {{}}}}' {LAST}""", "parameter's value"),
    "deep": (f"""UPDATE trials SET config = '{{"a": {"[" * 99}{"]" * 99}}}' {LAST}""", "parameter's value"),
    "deeper": (f"UPDATE problems SET portrait = '{'[' * 99_999}'", "is not from"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_is_refused_and_nothing_is_imported(tmp_path, edit):
    script, words = EDITS[edit]
    file = shutil.copyfile(FIXTURES / "trials-v3.sqlite", tmp_path / "trials")
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript(f"BEGIN; {script}; COMMIT")
    with pytest.raises(tw.FileError, match=f"cannot import .*{words}"):
        import_store(file)
    with store.open_store() as stored:
        assert stored.problems() == []


def test_a_page_that_leads_to_itself_is_refused(tmp_path):
    image = bytearray((FIXTURES / "trials-v3.sqlite").read_bytes())
    # The fourth page holds the trials. It becomes an interior page whose only child is itself.
    image[3 * 4096 : 3 * 4096 + 12] = bytes([5, 0, 0, 0, 0, 16, 0, 0, 0, 0, 0, 4])
    (tmp_path / "trials").write_bytes(image)
    with pytest.raises(tw.FileError, match="damaged"):
        import_store(tmp_path / "trials")


def test_too_many_rows_or_bytes_are_refused(monkeypatch):
    monkeypatch.setitem(foreign.MAX_ROWS, "trials", 1)
    with pytest.raises(tw.FileError, match="2 trials, and the limit is 1"):
        import_store(FIXTURES / "trials-v2.sqlite")
    monkeypatch.setattr(foreign, "MAX_FILE_BYTES", 1000)
    for file in FIXTURES / "trials-v2.sqlite", "/dev/zero":
        with pytest.raises(tw.FileError, match="more than 1,000 bytes"):
            import_store(file)
