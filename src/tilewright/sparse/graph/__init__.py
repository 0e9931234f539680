"""Designs as graphs of operators: what they are, which make sense, and their text."""
