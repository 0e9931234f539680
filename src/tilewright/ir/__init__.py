"""The loop IR: typed expressions, statements, their analyses and passes, and a reference interpreter."""
