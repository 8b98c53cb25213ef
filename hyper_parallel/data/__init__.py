"""From files to batches. It is given plain settings, and knows nothing of the trainer."""
