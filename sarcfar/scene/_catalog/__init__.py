"""STAC catalogs: searching them, and reading the assets of their items."""
