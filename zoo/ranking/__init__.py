"""Placing a layer among the reference layers: the suite, its training, and the card."""
