"""Files written from recorded results."""
