"""What the tuning commands share: their inputs, one loop over them, and their outputs.

These modules import the library, so a command imports them only when it runs.
"""
