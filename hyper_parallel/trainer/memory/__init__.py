"""A rank's memory, by arithmetic. It serves `hyper-parallel plan` and the trainer's memory budget."""
