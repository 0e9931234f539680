"""`tilewright devices`."""

import json
from dataclasses import asdict
from typing import Any

from tilewright.cli import options
from tilewright.core.errors import CompileError, DeviceError


def devices(as_json: options.Json = False) -> None:
    """List the devices with their measured memory bandwidth, and say how to get a missing kind."""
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
                lines.append(f"{info}: {size(info.memory)}, reads {significant(speed)} GB/s")
        except (DeviceError, CompileError) as error:
            missing[kind] = str(error)
            lines.append(f"{kind}: {error}")
    default = next((device["name"] for device in found if device["kind"] == "cuda"), "cpu")
    if as_json:
        print(json.dumps({"devices": found, "missing": missing, "default": default}))
    else:
        print(*lines, f"Default: {default}", sep="\n")
