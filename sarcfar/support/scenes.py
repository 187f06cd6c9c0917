"""The scene pipeline's readers and writers."""

from sarcfar._objects import measure_box
from sarcfar._objects.background import find_uncensored_cells
from sarcfar.scene._inputs.discovery import Source, find_sources
from sarcfar.scene._inputs.whole_files import Bands, read_bands
from sarcfar.scene._jobs.detection_job import Writer
from sarcfar.scene._jobs.executors import get_tile_thread_count
from sarcfar.scene._writers import tables
from sarcfar.scene._writers.run_metadata import Job
from sarcfar.scene._writers.text_formats import write_geojson

__all__ = [
    "Bands",
    "Job",
    "Source",
    "Writer",
    "find_sources",
    "find_uncensored_cells",
    "get_tile_thread_count",
    "measure_box",
    "read_bands",
    "tables",
    "write_geojson",
]
