"""The settings of a bundle, and the only code that looks into MONAI's parser."""
