"""What a search chooses: the outputs sorted into classes, and a design with a tiling for each class."""
