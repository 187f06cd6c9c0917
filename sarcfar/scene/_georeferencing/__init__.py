"""Conversion between pixels and geographic coordinates: geolocators, geoid and imaging geometry."""
