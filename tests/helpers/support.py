"""What several test files need: skipping with a reason, matrices, and an independent check."""

import importlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp

import tilewright as tw
from tilewright import cli
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
_QUIET_COMMAND = f"""
import runpy
runpy.run_path({str(Path(__file__).with_name("quiet.py"))!r})["hide_noise"]()
runpy.run_module("tilewright", run_name="__main__", alter_sys=True)
"""
H100 = DeviceInfo(
    "cuda",
    "cuda:0",
    "H100",
    132,
    80 << 30,
    1024,
    48 << 10,
    capability=90,
    dynamic_shared_bytes=227 << 10,
    cache_bytes=50 << 20,
    peak_bandwidth=3.35e12,
)


def absent(need, reason):
    """Skips, unless TILEWRIGHT_TEST_REQUIRE lists the need: CI sets it so that nothing is skipped unseen."""
    if need in os.environ.get("TILEWRIGHT_TEST_REQUIRE", "").split(","):
        pytest.fail(f"{need} is required: {reason}")
    pytest.skip(reason)


def need_device(name):
    try:
        open_device(name)
    except tw.DeviceMissingError as error:
        absent(name, str(error))
    return name


def need_module(name, need=None):
    try:
        return importlib.import_module(name)
    except ImportError:
        absent(need or name, f"{name} is not installed")


def shared(folder):
    path = ROOT.parent / "shared" / folder
    if not path.is_dir():
        pytest.skip(f"the public matrices in ../shared/{folder} are absent")
    return path


def python(code, *arguments, **options):
    """Starts a program that can import the tests' helpers."""
    paths = os.pathsep.join(sys.path)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments], env=os.environ | {"PYTHONPATH": paths}, **options
    )


def output_of(process, timeout=120):
    out, err = process.communicate(timeout=timeout)
    assert process.returncode == 0, err
    return out


def oclgrind(code):
    """Runs a program on the OpenCL simulator. Returns its complaints, and the output."""
    need_module("pyopencl", "opencl")
    if not shutil.which("oclgrind"):
        absent("oclgrind", "Oclgrind is not installed")
    options = ["--data-races", "--uniform-writes", "--build-options", "-cl-opt-disable"]
    command = ["oclgrind", *options, sys.executable, "-c", code]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    # Its compiler counts warnings aloud, such as those about a random program's x < x.
    return re.sub(r"\d+ warnings? generated.\n", "", done.stderr), done.stdout


def sanitize(tool, module, *arguments):
    """Runs one of the tests' programs under NVIDIA's compute-sanitizer, which must find nothing."""
    if not shutil.which("compute-sanitizer"):
        absent("compute-sanitizer", "compute-sanitizer is not installed")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*command, sys.executable, "-m", module, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 errors" in done.stdout


def tilewright(*arguments, status=0, traceback=False):
    start = (
        ("-c", _QUIET_COMMAND)
        if {"spmv", "gemm", "tune", "report"} & {*arguments[:1]}
        else ("-m", "tilewright")
    )
    command = [sys.executable, *start, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    assert ("Traceback" in done.stderr) == traceback
    return done


def refusal(*arguments):
    """The message of a command that must exit with 2 and print no result. It runs in this process."""
    with (
        mock.patch("sys.argv", ["tilewright", *arguments]),
        warnings.catch_warnings(action="error"),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    assert (ending.value.code, out.getvalue()) == (2, ""), err.getvalue()
    return err.getvalue()


def reader(folder, usual_name):
    """A function that saves text or bytes as a matrix file, and reads it."""

    def read(content, name=usual_name):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tw.sparse.read(folder / name)

    return read


def archive(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, text in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
    return data.getvalue()


def with_lengths(lengths, columns, seed=0, dtype=np.float64, spread=None):
    """Random values in rows of these lengths; with `spread`, columns stay within that of a random start."""
    rng = np.random.default_rng(seed)
    rows = []
    for length in lengths:
        span = min(columns, max(spread or columns, length))
        rows.append(np.sort(rng.choice(span, length, replace=False)) + rng.integers(0, columns - span + 1))
    indices = np.concatenate([np.zeros(0, int), *rows])
    parts = rng.uniform(-1, 1, len(indices)).astype(dtype), indices, np.r_[0, np.cumsum(lengths, dtype=int)]
    return sp.csr_array(parts, shape=(len(lengths), columns))


def uneven(dtype=np.float64, seed=0):
    """Empty, short, long and giant rows; some fit 16-bit columns and some do not."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 2, 3, 7, 33, 100], 700)
    lengths[[5, 300, 301, 699]] = 300, 9000, 1500, 70
    near = with_lengths(lengths, 1000 + 9000, seed, dtype, spread=1000)
    near.resize(700, 150_000)
    return sp.vstack([near, with_lengths([4, 0, 20_000, 9, 65] * 3, 150_000, seed, dtype)], "csr")


def vector(shape, dtype=np.float64, seed=1):
    real, imaginary = np.random.default_rng(seed).uniform(-1, 1, (2, *np.atleast_1d(shape)))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_product(y, matrix, x, alpha=1.0, beta=0.0, old=0.0):
    """y is SciPy's float64 result to rounding, with its NaNs and infinities in the same rows."""
    double = np.result_type(x.dtype, np.float64)
    wide, eps = sp.csr_array(matrix.astype(double)), np.finfo(x.dtype).eps
    with np.errstate(invalid="ignore"):
        exact = alpha * (wide @ x.astype(double)) + beta * np.asarray(old, double)
        scale = abs(alpha) * (abs(wide) @ np.abs(x.astype(double))) + np.abs(beta * old)
    assert y.dtype == x.dtype
    assert y.shape == exact.shape
    finite = np.isfinite(exact)
    if double.kind == "c":
        # Which half is infinite and which NaN depends on how a product is written.
        assert not np.isfinite(y[~finite]).any()
    else:
        np.testing.assert_array_equal(y[~finite], exact[~finite])
    assert np.all(np.abs(y[finite] - exact[finite]) <= 16 * eps * scale[finite])
