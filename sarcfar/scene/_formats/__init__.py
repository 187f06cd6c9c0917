"""One reader for each product type, and the parsers of their metadata."""
