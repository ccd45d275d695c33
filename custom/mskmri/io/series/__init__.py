"""What each series of a study is, from all its headers together, and which one a model should see."""
