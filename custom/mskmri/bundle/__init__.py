"""A bundle on disk and in MONAI's parser: overrides, the trained model, and how it is stored."""
