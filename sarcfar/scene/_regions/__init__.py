"""Land, water, areas of interest and exclusions, in a scene's pixels."""
