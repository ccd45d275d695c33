"""Load, predict and explain: the one road that every host takes."""
