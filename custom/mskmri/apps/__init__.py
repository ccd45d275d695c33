"""The two hosts: MONAI Deploy and MONAI Label."""
