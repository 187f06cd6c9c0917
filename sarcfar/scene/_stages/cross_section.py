"""Each ship's radar cross-section and incidence angle, from a product's calibration and geometry."""

import dataclasses

import numpy as np

from sarcfar._base.pixels import convert_power_to_db
from sarcfar.scene._scene import Scene
from sarcfar.scene._ships import Ship


def add_radiometry(ships: list[Ship], scene: Scene, echoes: np.ndarray) -> list[Ship]:
    """Set `incidence_deg`, and `rcs_dbsm` from the first band in which the ship was detected."""
    probe = np.zeros(1)
    band_indices = range(len(scene.channels))
    calibrated_bands = [k for k in band_indices if scene.cross_section(probe, probe, probe, k) is not None]
    if not (ships and (calibrated_bands or scene.acquisition)):
        return ships
    detections = [ship.detection for ship in ships]
    rows, cols, bands, powers = np.array([(d.row, d.col, d.band, d.echo_power or 0) for d in detections]).T
    cross_sections = np.zeros(len(ships))
    for band_index in calibrated_bands:
        is_in_band = bands == band_index
        cross_sections[is_in_band] = scene.cross_section(
            powers[is_in_band], rows[is_in_band], cols[is_in_band], band_index
        )
    angles = (
        scene.acquisition.incidence_deg(rows, cols).tolist() if scene.acquisition else [None] * len(ships)
    )
    return [
        dataclasses.replace(ship, rcs_dbsm=convert_power_to_db(rcs) if rcs > 0 else None, incidence_deg=angle)
        for ship, rcs, angle in zip(ships, cross_sections.tolist(), angles, strict=True)
    ]
