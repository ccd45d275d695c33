"""Where a prediction came from: heatmaps, the relevance of each slice, and the T-distribution's curve."""
