"""A summary's pattern as a PNG image, which is a tenth the size of the same cells in SVG."""

import base64
import struct
import zlib

from tilewright.report.summary import SHADES

# Shades differ only in opacity, so that one image suits a light page and a dark one.
_COLOUR = bytes([47, 118, 230])
_FAINTEST = 50


def as_url(pattern: str) -> str:
    lines = [bytes(map(int, line)) for line in pattern.split()]
    opacities = (_FAINTEST + (255 - _FAINTEST) * shade // (SHADES - 1) for shade in range(SHADES))
    chunks = {
        b"IHDR": struct.pack(">2I5B", len(lines[0]), len(lines), 8, 3, 0, 0, 0),
        b"PLTE": _COLOUR * (SHADES + 1),
        b"tRNS": bytes([0, *opacities]),
        b"IDAT": zlib.compress(b"".join(b"\0" + line for line in lines)),
        b"IEND": b"",
    }
    body = b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
