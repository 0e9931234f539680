"""From a schedule to the loop IR. `lower.py` lists the steps."""
