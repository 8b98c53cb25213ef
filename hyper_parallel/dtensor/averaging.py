"""What `fully_shard` needs to know of expert parallel. It lies here so that neither imports the other."""

# On a module whose weights meet the samples of several ranks: how many. It divides their gradients by that, which with
# fully_shard's own division gives the mean over all ranks. An explicit divide factor is the whole one, and removes it.
AVERAGED_OVER = "_hyper_parallel_averaged_over"
