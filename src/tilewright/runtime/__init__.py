"""Devices (compile, memory, launch, clock), array exchange and the compile cache."""
