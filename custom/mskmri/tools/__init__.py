"""What the `mskmri` command does beside the bundles' workflows."""
