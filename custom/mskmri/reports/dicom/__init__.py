"""A prediction as DICOM objects in its own study."""
