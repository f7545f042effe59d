"""Fine-tuning: the ``train`` command, its recipes and the training loop."""
