"""Tables and public layouts to records, splits, the audit, the cache, and synthetic phantoms."""
