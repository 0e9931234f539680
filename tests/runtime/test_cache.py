import pytest

import tilewright as tw
from tilewright.runtime import cache


def test_a_binary_is_built_once_for_a_key_and_again_if_damaged(own_cache):
    builds = []

    def fetch(key):
        return cache.compiled([key], lambda: builds.append(key) or key.encode())

    path, binary = fetch("one")
    assert fetch("one") == (path, binary) == (path, b"one")
    fetch("two")
    assert builds == ["one", "two"]
    path.write_bytes(path.read_bytes()[:-1])
    assert fetch("one")[1] == b"one"
    assert builds == ["one", "two", "one"]
    assert len(list(path.parent.iterdir())) == 2


def test_an_unusable_directory_is_named(own_cache):
    own_cache.write_text("a file, not a folder")
    with pytest.raises(tw.StoreError, match="TILEWRIGHT_CACHE_DIR"):
        cache.compiled(["key"], lambda: b"binary")
