"""Timing calls on a card, and checking that the card runs normally."""
