"""What a search tries: a white list of graph skeletons, and the facts that choose among them."""
