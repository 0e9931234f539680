"""The CPU kernel's engine, with its plan, its default space and a model of its time."""
