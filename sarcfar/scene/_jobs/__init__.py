"""Jobs over many scenes: tile executors, worker pools, checkpoints and the work for each scene."""
