"""Vendor libraries to compare with. No operator ever calls one."""
