"""DICOM files to stacks of slices, and stacks to voxels."""
