"""Predictions, and what evaluation makes of them: tables, metrics, figures and the report."""
