"""Random programs under random schedules, checked against NumPy."""
