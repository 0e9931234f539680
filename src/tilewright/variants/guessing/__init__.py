"""Guesses what a kernel's host supplies: macros, files in front, and include folders.

The check goes on with the guesses, so that one missing macro does not hide every real fault.
"""
