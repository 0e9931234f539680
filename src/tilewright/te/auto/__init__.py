"""Automatic scheduling: from tensor expressions alone to a searched and verified function."""
