"""What becomes of a sum before it is stored: an expression of it and of extra arrays."""
