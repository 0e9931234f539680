"""Functions from a statement to one that means the same. One pass a file."""
