"""Random programs under random schedules, checked against NumPy. `python -m fuzz --help` runs many."""
