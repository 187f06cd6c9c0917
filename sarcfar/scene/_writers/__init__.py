"""Writers for each output format."""
