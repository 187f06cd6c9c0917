"""AIS matching: which detections match an AIS ship, which are dark, and which AIS ships were missed."""

from sarcfar.scene._ais.file_reader import check_ais
from sarcfar.scene._ais.scene_matching import format_ais_summary, mark_unmatched, match_ais

__all__ = ["check_ais", "format_ais_summary", "mark_unmatched", "match_ais"]
