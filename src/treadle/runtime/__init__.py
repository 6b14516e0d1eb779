"""`Agent`, and the one driver that carries out what `decide` says."""
