"""Random inputs for each part of Tilewright, with independent checks. Each runs as `python -m fuzz.NAME`."""
