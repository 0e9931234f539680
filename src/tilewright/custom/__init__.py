"""Tuning for users' own kernels and schedules."""
