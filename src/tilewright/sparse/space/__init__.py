"""The designs that a search tries: a fixed list of skeletons, chosen by the matrix's features."""
