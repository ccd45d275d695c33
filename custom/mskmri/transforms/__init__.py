"""From an exam to the network's input, and augmentation."""
