"""A trained model: what it says of itself, how it decides, what it refuses, and how it is stored."""
