"""The MONAI Label app: infer, label exams, train from those labels, and pick the next exam to label."""
