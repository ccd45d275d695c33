"""`mskmri compare`: several systems on the same splits, in one table."""
