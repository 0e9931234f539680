"""There is no phone here: a script stands in for adb, and the helper runs on this machine's driver."""

import json
import os

import psutil
import pytest
from helpers.checking import kernel, need_compiler, script, write
from helpers.support import tilewright

import tilewright as tw

ADB = """#!/bin/sh
phone='{phone}'
export LD_LIBRARY_PATH="$phone"
echo "$*" >> "$phone/log"
if [ "$1" = -s ]; then
    [ "$2" = R58M ] || {{ echo "adb: device '$2' not found" >&2; exit 1; }}
    shift 2
fi
here() {{ echo "$*" | sed "s|/data/local/tmp|$phone|g"; }}
case "$1 $2" in
    "get-state ") echo device;;
    "shell getprop") echo arm64-v8a;;
    "shell -T") echo "WARNING: linker: unused DT entry"; exec "$(here "$3")";;
    shell*) sh -c "$(here "$2")";;
    push*) cp "$2" "$(here "$3")";;
esac
"""
NDK_CLANG = """#!/bin/sh
[ "$1" = --target=aarch64-linux-android24 ] || exit 1
shift
exec cc -Wall -Werror -pthread "$@"
"""


@pytest.fixture
def phone(tmp_path, monkeypatch):
    need_compiler("opencl")
    folder = write(tmp_path / "phone" / "log", "").parent
    loader = next(each.path for each in psutil.Process().memory_maps() if "/libOpenCL" in each.path)
    (folder / "libOpenCL.so").symlink_to(loader)
    script(tmp_path / "bin" / "adb", ADB.format(phone=folder))
    script(tmp_path / "ndk/toolchains/llvm/prebuilt/linux-x86_64/bin/clang", NDK_CLANG)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path / "ndk"))
    monkeypatch.setenv("POCL_CACHE_DIR", str(folder))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("serial", [[], ["R58M"]])
def test_the_phones_driver_judges_and_its_shell_sees_no_macro(serial, phone, tmp_path):
    write(tmp_path / "k" / "h.h", "#ifdef A\n#define VALUE nowhere\n#else\n#define VALUE SUM(1, 2)\n#endif")
    path = write(tmp_path / "k" / "k.cl", '#include "h.h"\n' + kernel("x[0] = VALUE;", ".cl"))
    done = tilewright("check", "--adb", *serial, path, "-DSUM(a,b)=(a + b)", "--json", status=1)
    (failure,) = json.loads(done.stdout)["failures"]
    assert (failure["file"], failure["line"], failure["macros"]) == (str(path), 3, {"A": "1"})
    assert failure["compiler"].startswith(":".join(["adb", *serial]) + " (")
    log = (phone / "log").read_text()
    assert "SUM" not in log
    assert ("-s R58M" in log) == bool(serial)


@pytest.mark.slow
def test_a_driver_that_crashes_is_a_finding(phone, tmp_path):
    body = "#ifdef A\n#pragma clang __debug crash\n#endif"
    report = tw.variants.check(write(tmp_path / "k.cl", kernel(body, ".cl")), compiler="adb", jobs=1)
    assert [(each.macros, each.count) for each in report.failures] == [({"A": "1"}, 1)]


def test_an_absent_phone_or_ndk_is_named(phone, tmp_path, monkeypatch):
    path = write(tmp_path / "k.cl", kernel("", ".cl"))
    with pytest.raises(tw.DeviceMissingError, match="device 'other' not found"):
        tw.variants.check(path, compiler="adb:other")
    for name in "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_NDK":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(tw.DeviceMissingError, match="set ANDROID_NDK_HOME"):
        tw.variants.check(path, compiler="adb")
