"""What every tuned operator shares: calling and saving."""
