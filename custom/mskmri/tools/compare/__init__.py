"""Several systems on the same splits, and cross-validation."""
