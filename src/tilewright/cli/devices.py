"""`tilewright devices`."""

import json
from dataclasses import asdict
from typing import Any

from tilewright.cli import options
from tilewright.core.errors import CompileError, DeviceError


def devices(as_json: options.Json = False) -> None:
    """List the devices that Tilewright can use.

    Shows each device's memory and measured read bandwidth. If CUDA or OpenCL is unavailable, it says what
    to install.
    """
    from tilewright.core.units import significant, size
    from tilewright.runtime import registry
    from tilewright.runtime.bandwidth import read_bandwidth

    found: list[dict[str, Any]] = []
    missing: dict[str, str] = {}
    lines = []
    for kind in registry.KINDS:
        try:
            for device in map(registry.open_device, registry.names(kind)):
                info, speed = device.info, read_bandwidth(device) / 1e9
                found.append(asdict(info) | {"bandwidth_gbs": speed})
                lines.append(
                    f"{info}: {size(info.memory)} of memory, read bandwidth {significant(speed)} GB/s"
                )
        except (DeviceError, CompileError) as error:
            missing[kind] = str(error)
            lines.append(f"{kind}: {error}")
    default = next((device["name"] for device in found if device["kind"] == "cuda"), "cpu")
    if as_json:
        print(json.dumps({"devices": found, "missing": missing, "default": default}))
    else:
        print(*lines, f"Default device: {default}", sep="\n")
