"""The pre-commit hook, under pre-commit itself."""

import os
import subprocess
import sys
import tomllib

import pytest
from helpers.checking import SUFFIXES, kernel, need_compiler, write
from helpers.support import ROOT, need_module


@pytest.fixture
def hook():
    need_module("pre_commit")
    (hook,) = need_module("pre_commit.clientlib").load_manifest(str(ROOT / ".pre-commit-hooks.yaml"))
    return hook


def test_the_hook_installs_the_compilers_that_come_as_wheels(hook):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = [each.partition(";")[0] for each in hook["additional_dependencies"]]
    assert installed == extras["cuda"] + extras["opencl"]


@pytest.mark.slow
def test_the_hook_fails_on_broken_files_and_on_those_it_cannot_check(hook, tmp_path):
    suffixes = [SUFFIXES[need_compiler(name)] for name in ("cc", "clang", "nvrtc")]
    # This environment stands in for the one that pre-commit would download.
    local = hook | {"language": "system", "additional_dependencies": []}
    local["entry"] = f"'{sys.executable}' -m {hook['entry']}"
    config = need_module("yaml").safe_dump({"repos": [{"repo": "local", "hooks": [local]}]})
    project = write(tmp_path / "project" / ".pre-commit-config.yaml", config).parent
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"PRE_COMMIT_HOME": str(tmp_path / "home"), "PYTHONPATH": os.pathsep.join(sys.path)}

    def commit(text, **variables):
        for suffix in suffixes:
            write(project / f"k{suffix}", kernel(f"#ifdef A\nx[0] = {text};\n#endif", suffix))
        command = f"git init -q && git add . && '{sys.executable}' -m pre_commit run"
        done = subprocess.run(
            command, shell=True, cwd=project, env=environment | variables, capture_output=True, text=True
        )
        return done.returncode, done.stdout

    status, said = commit("nowhere")
    assert (status, [f"k{suffix}:3: error" in said for suffix in suffixes]) == (1, [True] * 3)
    assert commit("1")[0] == 0
    status, said = commit("1", CC="no-such-compiler")
    assert (status, "Not checked: k.c" in said) == (1, True)
