"""The one tuner behind every family: spaces, search, isolated measurement and the trial store."""
