import subprocess

import numpy as np
import pytest

from tilewright.core.program import Kernel
from tilewright.runtime import cc
from tilewright.runtime.cpu import load_library

VALUE = "int value(void) { return VALUE; }"


def test_a_binary_is_built_again_when_the_script_in_cc_changes(tmp_path, monkeypatch):
    script = tmp_path / "wrapper.sh"
    monkeypatch.setenv("CC", f"sh {script}")
    for value in 2, 3:
        # The macros that the compiler predefines do not show this change.
        script.write_text(f'case "$*" in *-shared*) exec cc -DVALUE={value} "$@";; esac; exec cc "$@"')
        assert load_library(VALUE, []).value() == value


def test_a_binary_is_built_again_when_a_system_header_changes(tmp_path, monkeypatch):
    (folder := tmp_path / "a folder").mkdir()
    monkeypatch.setenv("C_INCLUDE_PATH", str(folder))
    kernel, built = Kernel(f"#include <value.h>\n{VALUE}", "", ""), []
    for value in 2, 30:
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
        built.append(cc.shared_library(kernel).read_bytes())
    assert built[0] != built[1]
    monkeypatch.setattr(subprocess, "run", None)
    assert cc.shared_library(kernel).read_bytes() == built[1]


@pytest.mark.parametrize("option", ["-ffast-math", "-Ofast", "-funsafe-math-optimizations"])
def test_loading_a_library_leaves_subnormal_numbers_alone(option):
    tiny = np.full(4, 1e-40, np.float32)
    bits = tiny.view(np.int32).copy()
    load_library(VALUE, ["-DVALUE=1", option])
    np.testing.assert_array_equal((tiny * np.float32(1)).view(np.int32), bits)


def test_fast_math_in_cc_does_not_reach_our_kernels(monkeypatch):
    monkeypatch.setenv("CC", "cc -ffast-math")
    source = "int value(void) { volatile float zero = 0; float nan = zero / zero; return nan != nan; }"
    assert load_library(source, []).value() == 1
