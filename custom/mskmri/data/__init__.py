"""Files to exams, tables and dataset layouts to records, splits, and synthetic phantoms."""
