"""Parsing of polarisation, scale, product name and time from the names of files and bands."""

import re
from datetime import UTC, datetime
from pathlib import PurePath

_POLARISATION = re.compile(r"(?<![A-Z])([HV]{2})(?![A-Z])")
_PRODUCT = re.compile(r"S1[A-Z]_\w\w_\w{4}_\w{4}_\d{8}T\d{6}_\d{8}T\d{6}_\d{6}_[0-9A-F]{6}(_[0-9A-F]{4})?")
_TIME = re.compile(r"(?<!\d)(?:19|20)\d{6}T\d{6}(?!\d)", re.IGNORECASE)
_CAPELLA_TIME = re.compile(r"CAPELLA_\w*?_(\d{8})(\d{6})_\d{14}", re.IGNORECASE)
_SCALE_WORDS = {
    "db": "db|decibels?",
    "amplitude": "amplitude|magnitude",
    "intensity": "intensity|power|(?:sigma|gamma|beta)_?(?:0|nought)",
}
# ASF HyP3 encodes the scale in one letter. OPERA and Planetary Computer RTC products are power.
_PUBLISHED_SCALES = {
    "db": r"_RTC\d+_[A-Z]_[gs]d[a-z]{4}_",
    "amplitude": r"_RTC\d+_[A-Z]_[gs]a[a-z]{4}_",
    "intensity": r"_RTC\d+_[A-Z]_[gs]p[a-z]{4}_|^OPERA_L2_RTC|\.rtc$",
}
ANCILLARY_WORDS = frozenset(
    """angle area bathymetry browse date dem elevation inc incidence direction lat latitude layover linci
    local lon longitude looks ls map mask noise number of overlay owi phase preview quality quicklook rgb
    shadow speed thumbnail thumb wind""".split()  # noqa: SIM905
)
"""The words in the names of ancillary layers, which accompany an image but contain no backscatter."""


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, split at punctuation and at CamelCase boundaries."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).lower())


def parse_polarisation(text: str) -> str | None:
    """Return VV, VH, HH or HV if `text` contains exactly one of them; otherwise None."""
    matches = set(_POLARISATION.findall(text.upper()))
    return matches.pop() if len(matches) == 1 else None


def strip_polarisation(stem: str) -> str:
    """Return the part of `stem` common to an acquisition's files. Sentinel-1's file number is removed too."""
    common_stem = _POLARISATION.sub("", stem.upper())
    return re.sub(r"-00\d(-COG)?$", "", common_stem) if "-GRD-" in common_stem else common_stem


def parse_scale(description: str) -> str | None:
    """Return the scale that a band's unit, name or tags state, if any."""
    for scale, words in _SCALE_WORDS.items():
        if re.search(f"(?<![a-z])({words})(?![a-z])", description.lower()):
            return scale
    return None


def parse_file_name_scale(stem: str) -> str | None:
    """Return the scale that a file's `stem` states. "power" is ignored: it may mean a power station."""
    published = (scale for scale, pattern in _PUBLISHED_SCALES.items() if re.search(pattern, stem))
    return next(published, None) or parse_scale(stem.lower().replace("power", ""))


def find_product_name(path: PurePath) -> str | None:
    """Return the Sentinel-1 product name in the file name of `path` or in its directory's name."""
    directories = path.parents[:2] if path.parent.name.lower() == "measurement" else path.parents[:1]
    return next(filter(None, (parse_product_name(entry.name) for entry in (path, *directories))), None)


def parse_product_name(text: str) -> str | None:
    """Return the Sentinel-1 product name in `text`, if any."""
    match = _PRODUCT.search(text)
    return match[0] if match else None


def parse_start_time(name: str) -> datetime | None:
    """Return the first time such as 20240102T030405 in `name`, which by convention is the start time."""
    match = _TIME.search(_CAPELLA_TIME.sub(r"\1T\2_", name))
    return parse_time(match[0].upper()) if match else None


def parse_time(text: str) -> datetime | None:
    """Parse an ISO 8601 time, as UTC unless it has an offset. Return None if `text` is invalid."""
    try:
        return to_utc(datetime.fromisoformat(text.strip()))
    except (ValueError, OverflowError):
        return None


def to_utc(time: datetime) -> datetime:
    """Convert `time` to UTC. A naive time is interpreted as UTC."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
