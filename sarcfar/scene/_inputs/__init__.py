"""From the user's inputs to a `Scene`: discovery, grouping, band selection and `open_scene`."""
