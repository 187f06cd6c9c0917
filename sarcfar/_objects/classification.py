"""Classification of each measured object as a ship, or as a part, a sidelobe or a wake of a stronger one."""

import math

import numpy as np

from sarcfar._base.jit import compile_package_kernel, compile_subroutine
from sarcfar._objects import tuning
from sarcfar._objects.confidence import compute_confidence, compute_radiometric_confidence, is_typical_ship
from sarcfar._objects.segmentation import SATURATED_POWER

UNDECIDED, SHIP, SIDELOBE, WAKE, TOO_LONG, CLUTTER, LOW_CONFIDENCE, PART = range(8)
"""The decision on a `HULL` record."""
FLAGS = {SHIP: (), SIDELOBE: ("sidelobe",), WAKE: ("wake",), TOO_LONG: ("too_long",), CLUTTER: ("clutter",)}
"""The flags of the decisions that are reported."""

_BUCKET_ROW_STRIDE = 1 << 21
_BUCKET_IMAGE_STRIDE = 1 << 42


def select_significant(records: np.ndarray, min_area: float) -> np.ndarray:
    """Return the `HULL` records, of one image or a stack, with enough evidence, area and contrast."""
    return records.compress(_mark_significant(records, min_area))


def classify_candidates(
    records: np.ndarray, strengths: np.ndarray, aspect: float, max_length: float
) -> np.ndarray:
    """Return the `HULL` records with their decisions, sorted by image, row and column.

    A non-zero confidence is kept. A ship inherits the bands of its parts, and their powers in the first band.
    """
    if len(records) < 2:
        _classify_records(
            records, strengths, _compute_buckets(records), np.arange(len(records)), aspect, max_length
        )
        return records
    buckets, rows, cols = _compute_buckets(records), records["row"], records["col"]
    order = buckets.argsort()
    strength_order = order.argsort()[np.lexsort((records["band"], cols, rows, -strengths))]
    records = records.take(order)
    _classify_records(records, strengths[order], buckets[order], strength_order, aspect, max_length)
    return records.take(np.lexsort((records["band"], records["col"], records["row"], records["image"])))


@compile_package_kernel
def reject_clutter(records: np.ndarray, unit: float) -> None:
    """Apply `tuning.RADIOMETRIC_CONFIDENCE` and reject improbable ships. A sample is `unit` metres high."""
    ramp_start, ramp_stop = tuning.CLUTTER_METRES
    for record in records:
        if record["decision"] == SHIP and not record["is_stretched"]:
            record["confidence"], untruncated_confidence = compute_radiometric_confidence(record)
            metres = unit * (record["length"] - tuning.LENGTH_BLUR * record["blur"])
            ramp = min((metres - ramp_start) / (ramp_stop - ramp_start), 1.0)
            if untruncated_confidence < ramp * tuning.CLUTTER_CONFIDENCE:
                record["decision"], record["confidence"] = CLUTTER, 0.0


@compile_package_kernel
def are_sidelobes(echoes: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Whether each `HULL` record in `echoes` is a sidelobe of the one in `sources` at the same index."""
    is_sidelobe = np.empty(echoes.size, np.bool_)
    for k in range(echoes.size):
        is_sidelobe[k] = _is_sidelobe(echoes[k], sources[k])
    return is_sidelobe


@compile_package_kernel
def _mark_significant(records: np.ndarray, min_area: float) -> np.ndarray:
    is_significant, image_count = np.empty(records.size, np.bool_), 0
    for record in records:
        image_count = max(image_count, int(record["image"]) + 1)
    max_peaks = np.zeros(image_count)
    for k, record in enumerate(records):
        is_significant[k] = (
            record["evidence"] >= tuning.MIN_EVIDENCE
            and record["area"] >= min_area
            and record["length"] <= tuning.MAX_ELONGATION * record["width"]
        )
        if is_significant[k]:
            max_peaks[int(record["image"])] = max(max_peaks[int(record["image"])], record["peak"])
    for k, record in enumerate(records):
        # A display stretch is recognized by the pixel values, for any dtype.
        record["is_stretched"] = max_peaks[int(record["image"])] == SATURATED_POWER
        if not record["is_stretched"]:
            is_significant[k] &= record["smooth_peak"] >= tuning.MIN_PEAK_RATIO * record["clutter_level"]
    return is_significant


@compile_package_kernel
def _compute_buckets(records: np.ndarray) -> np.ndarray:
    """Return each record's spatial bucket. Only records in the surrounding 3 x 3 buckets affect it."""
    buckets = np.empty(records.size, np.int64)
    for k, record in enumerate(records):
        row, col = int(record["row"] / tuning.SIDELOBE_RADIUS), int(record["col"] / tuning.SIDELOBE_RADIUS)
        buckets[k] = int(record["image"]) * _BUCKET_IMAGE_STRIDE + row * _BUCKET_ROW_STRIDE + col
    return buckets


@compile_package_kernel
def _classify_records(
    records: np.ndarray,
    strengths: np.ndarray,
    buckets: np.ndarray,
    strength_order: np.ndarray,
    aspect: float,
    max_length: float,
) -> None:
    """Classify `records`, which are sorted by `buckets`, in `strength_order`."""
    # These columns exclude most pairs and, unlike whole records, stay in the cache.
    table = np.empty((4, records.size))
    rows, cols, half_lengths, peaks = table[0], table[1], table[2], table[3]
    for k, record in enumerate(records):
        rows[k], cols[k], half_lengths[k] = record["row"], record["col"] * aspect, record["length"] / 2
        peaks[k] = record["peak"] - tuning.SPECKLE * record["clutter_level"]
    is_pending, min_confidence = np.ones(records.size, np.bool_), np.zeros(records.size)

    for k in strength_order:
        if not is_pending[k]:
            continue
        ship, is_pending[k] = records[k], False
        _classify_record(ship, float(min_confidence[k]), max_length)
        length, max_leakage = ship["length"], tuning.ALONG_ARM * tuning.ARM_LEAK[0] * ship["band_peak"]
        near_distance, inverse_aspect = (tuning.SUPPRESSION[0] + 1) * length + 2, 1 / max(aspect, 1.0)
        for step in range(-1, 2):
            first = buckets[k] + step * _BUCKET_ROW_STRIDE - 1
            for j in range(_search_sorted(buckets, first), _search_sorted(buckets, first + 3)):
                distance = max(abs(rows[j] - rows[k]), abs(cols[j] - cols[k]))
                is_near = distance <= near_distance + half_lengths[j]
                from_peak = inverse_aspect * (distance - length)
                if not (is_pending[j] & (is_near | (peaks[j] * from_peak * from_peak <= max_leakage))):
                    continue
                other = records[j]
                along, across = _project_offset(other, ship, aspect)
                if _is_part(other, ship, along, across):
                    other["decision"], is_pending[j] = PART, False
                    _merge_part(other, ship)
                elif _is_sidelobe(other, ship):
                    other["decision"], other["confidence"], is_pending[j] = SIDELOBE, 0.0, False
                elif is_near:
                    ratio = strengths[k] / strengths[j]
                    min_confidence[j] = max(
                        min_confidence[j], _apply_suppression(other, ship, along, across, ratio, aspect)
                    )


@compile_subroutine
def _classify_record(record: np.void, min_confidence: float, max_length: float) -> None:
    """Set the decision of an object that is a wake if its confidence is below `min_confidence`."""
    record["confidence"] = probability = record["confidence"] or compute_confidence(record)
    if record["length"] - tuning.LENGTH_BLUR * record["blur"] > max_length:
        record["decision"], record["confidence"] = TOO_LONG, 0.0
    elif probability < min_confidence:
        record["decision"], record["confidence"] = WAKE, 0.0
    elif record["is_stretched"] and probability < tuning.MIN_CONFIDENCE and not is_typical_ship(record):
        record["decision"] = LOW_CONFIDENCE
    else:
        record["decision"] = SHIP


@compile_subroutine
def _search_sorted(values: np.ndarray, value: int) -> int:
    """`np.searchsorted`, which takes Numba seconds to compile."""
    low, high = 0, values.size
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return low


@compile_subroutine
def _project_offset(other: np.void, ship: np.void, aspect: float) -> tuple[float, float]:
    """The distance from the centre of `ship` to that of `other`, along and across the ship's axis."""
    down, right = other["row"] - ship["row"], (other["col"] - ship["col"]) * aspect
    sin, cos = math.sin(ship["axis"]), math.cos(ship["axis"])
    return abs(right * sin - down * cos), abs(right * cos + down * sin)


@compile_subroutine
def _is_part(part: np.void, ship: np.void, along: float, across: float) -> bool:
    half = 0.5 + tuning.PART_MARGIN
    return along < half * ship["length"] + part["length"] / 2 and across < half * ship["width"] + 2


@compile_subroutine
def _merge_part(part: np.void, ship: np.void) -> None:
    ship["bands"] = int(ship["bands"]) | int(part["bands"])
    if part["band"] < ship["band"]:
        ship["band"], ship["band_peak"], ship["echo"] = part["band"], part["band_peak"], part["echo"]


@compile_subroutine
def _is_sidelobe(echo: np.void, ship: np.void) -> bool:
    """Whether `echo` is faint enough to be a sidelobe of `ship`, and lies on an arm of its sidelobe cross.

    In radar geometry the arms follow rows and columns. In a map projection they are rotated, but a fragment
    of one still points at the ship.
    """
    down, right = echo["row"] - ship["peak_row"], echo["col"] - ship["peak_col"]
    distance = math.hypot(down, right)
    if echo["band"] != ship["band"] or distance > tuning.SIDELOBE_RADIUS:
        return False
    is_on_arm = min(abs(down), abs(right)) < tuning.ARM_WIDTH
    is_pointing = _is_pointing_at(echo, down, right, ship["length"] / 2)
    allowance = tuning.ALONG_ARM if is_on_arm and is_pointing else 1.0
    max_leakage = min(allowance * tuning.ARM_LEAK[0] / distance**2, tuning.ARM_LEAK[1])
    is_faint = echo["peak"] <= max_leakage * ship["band_peak"] + tuning.SPECKLE * echo["clutter_level"]
    is_faint &= echo["peak"] <= tuning.MAX_SIDELOBE_FRACTION * ship["band_peak"]
    return is_faint and (is_on_arm or is_pointing)


@compile_subroutine
def _is_pointing_at(streak: np.void, down: float, right: float, radius: float) -> bool:
    """Whether `streak` is elongated towards a disc of `radius` at offset (-`down`, -`right`) from it."""
    lateral_offset = abs(right * math.cos(streak["axis"]) + down * math.sin(streak["axis"]))
    return streak["length"] > 2 * streak["width"] and lateral_offset < 0.25 * math.hypot(down, right) + radius


@compile_subroutine
def _apply_suppression(
    other: np.void, ship: np.void, along: float, across: float, ratio: float, aspect: float
) -> float:
    """Update the suppression of `other` by `ship`, which is `ratio` times stronger.

    Return the confidence below which `other` is classified as the ship's wake or smear.
    """
    gap = math.hypot(max(along - ship["length"] / 2, 0.0), max(across - ship["width"] / 2, 0.0))
    lengths = gap / ship["length"]
    if lengths < tuning.SUPPRESSION[0]:
        other["suppression"] = max(
            other["suppression"], math.log(min(ratio, tuning.SUPPRESSION[1])) / (1 + lengths)
        )
    if ratio < tuning.WAKE_RATIO or ship["decision"] == TOO_LONG:
        return 0.0
    down, right = other["row"] - ship["row"], (other["col"] - ship["col"]) * aspect
    is_close = gap - other["length"] / 2 < tuning.TRAIL[0] * max(ship["length"], other["length"])
    is_faint = ratio * other["area"] / ship["area"] > tuning.TRAIL[1]
    if is_close and is_faint and _is_pointing_at(other, down, right, 0.0):
        return math.inf
    max_lengths, min_confidence = tuning.WAKE_IN_STRETCHED if other["is_stretched"] else tuning.WAKE
    return min_confidence if lengths < max_lengths else 0.0
