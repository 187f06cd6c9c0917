"""The ship finder: prescreen, segmentation, oriented box fit and classification."""

from sarcfar._objects.arrays import detect
from sarcfar._objects.band import Band
from sarcfar._objects.boxes import measure_box
from sarcfar._objects.detection import Detection
from sarcfar._objects.finder import Criteria, Found, ShipFinder
from sarcfar._objects.layer import Layer

__all__ = ["Band", "Criteria", "Detection", "Found", "Layer", "ShipFinder", "detect", "measure_box"]
