"""A C preprocessor that follows many variants of a file at once."""
