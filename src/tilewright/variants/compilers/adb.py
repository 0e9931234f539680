"""The OpenCL driver of an Android phone, through `kernels/helper.c`."""

import hashlib
import os
import struct
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tilewright.core.errors import DeviceError, DeviceMissingError
from tilewright.runtime import cache
from tilewright.variants.compilers.base import must_run
from tilewright.variants.compilers.driver import Driver

HELPER = Path(__file__).parents[1] / "kernels" / "helper.c"
_GREETING = b"tilewright helper ready\n"
_TRIPLES = {
    "arm64-v8a": "aarch64-linux-android",
    "armeabi-v7a": "armv7a-linux-androideabi",
    "x86_64": "x86_64-linux-android",
    "x86": "i686-linux-android",
}
_API_LEVEL = 24
_NDK_VARIABLES = ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_NDK")
_ADVICE = "install adb, and connect a phone with USB debugging on"


def _ndk_compiler() -> Path:
    for root in filter(None, map(os.environ.get, _NDK_VARIABLES)):
        for compiler in Path(root).glob("toolchains/llvm/prebuilt/*/bin/clang"):
            return compiler
    raise DeviceMissingError(
        "cannot find the Android NDK, which builds the phone's helper; set ANDROID_NDK_HOME"
    )


@dataclass(frozen=True)
class AndroidDriver(Driver):
    serial: str
    """Empty if only one phone is connected."""

    @property
    def name(self) -> str:
        return f"adb:{self.serial}" if self.serial else "adb"

    @property
    def _adb(self) -> list[str]:
        return ["adb", *(["-s", self.serial] if self.serial else [])]

    def _install(self) -> str:
        """Builds and installs the helper. Returns its path, the only text that the phone's shell is given."""
        abi = must_run([*self._adb, "shell", "getprop", "ro.product.cpu.abi"], _ADVICE).stdout.strip()
        if abi not in _TRIPLES:
            raise DeviceMissingError(
                f"cannot build for the phone: its ABI is {abi!r}, not one of {', '.join(_TRIPLES)}"
            )
        command = [str(_ndk_compiler()), f"--target={_TRIPLES[abi]}{_API_LEVEL}", "-O1", str(HELPER), "-ldl"]
        local = Path(tempfile.gettempdir(), "helper")

        def build() -> bytes:
            must_run([*command, "-o", str(local)], "it must be of NDK r19 or newer")
            return local.read_bytes()

        binary = cache.compiled([command, HELPER.read_text(encoding="utf-8")], build)[1]
        local.write_bytes(binary)
        remote = f"/data/local/tmp/tilewright-{hashlib.sha256(binary).hexdigest()[:12]}"
        # Another worker may be running the one that is there.
        draft = f"{remote}-{os.getpid()}"
        must_run([*self._adb, "push", str(local), draft], _ADVICE)
        must_run([*self._adb, "shell", f"chmod 755 {draft} && mv {draft} {remote}"], _ADVICE)
        return remote

    @cached_property
    def _helper(self) -> tuple["subprocess.Popen[bytes]", str]:
        # With no terminal, adb leaves the bytes alone.
        helper = subprocess.Popen(
            [*self._adb, "shell", "-T", self._install()], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert helper.stdout is not None
        if not any(line.endswith(_GREETING) for line in helper.stdout):
            raise DeviceMissingError(
                f"the helper does not run on the phone (exit status {helper.wait()}); it needs Android 7"
            )
        failed, message = self._reply(helper)
        if failed:
            raise DeviceMissingError(f"cannot use the phone's OpenCL: {message}")
        return helper, message

    def _reply(self, helper: "subprocess.Popen[bytes]") -> tuple[bool, str]:
        assert helper.stdout is not None
        if len(head := helper.stdout.read(8)) < 8:
            # Raises if the phone was disconnected, which must not be reported as the kernel's failure.
            must_run([*self._adb, "get-state"], _ADVICE)
            raise DeviceError(f"the phone's compiler ended with exit status {helper.wait()}")
        status, length = struct.unpack("<iI", head)
        return status != 0, helper.stdout.read(length).decode(errors="replace").strip("\0")

    def device(self) -> tuple[str, str]:
        model, _, version = self._helper[1].partition("\n")
        return model, version

    def build(self, source: bytes, options: str) -> tuple[bool, str]:
        helper = self._helper[0]
        assert helper.stdin is not None
        with suppress(BrokenPipeError):
            for part in os.fsencode(options), source:
                helper.stdin.write(struct.pack("<I", len(part)) + part)
            helper.stdin.flush()
        return self._reply(helper)
