"""The search of one scene: its plan, the per-tile search, and the merged result."""
