"""What `SupervisedTrainer` lacks for exams of different lengths: data, one update, checkpoints and the final model."""
