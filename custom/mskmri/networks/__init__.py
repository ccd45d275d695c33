"""Slice encoder -> optional slice weighting -> pooling over slices and head -> calibration."""
