"""Which cases a search tries: the default ones or those of a user's file, and how users name them."""
