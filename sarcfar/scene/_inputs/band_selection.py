"""Band selection, and merging of I/Q band pairs into complex bands."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sarcfar._base.errors import SettingError
from sarcfar._base.tiles import Pair, Window
from sarcfar.scene._formats import name_parsing
from sarcfar.scene._io.pixel_stores import Patch, Store, allocate_buffer
from sarcfar.scene._radiometry.patch_sampling import sample_patches
from sarcfar.scene._radiometry.scale_checks import is_iq_component
from sarcfar.scene._scene import Channel

_REAL_WORDS, _IMAGINARY_WORDS = {"i", "re", "real", "inphase"}, {"q", "im", "imag", "imaginary", "quadrature"}
_GEOMETRY_WORDS = {"angle", "dem", "elevation", "incidence", "lat", "latitude", "lon", "longitude"}
_ANCILLARY_WORDS = _GEOMETRY_WORDS | {"mask", "noise", "phase"}


def parse_band_names(band: str | int | None) -> tuple[str, ...]:
    """Return the comma-separated names or numbers in `band`, in upper case."""
    return () if band is None else tuple(name.strip().upper() for name in str(band).split(","))


def select_bands(
    channels: Sequence[Channel], requested: tuple[str, ...], max_unnamed: float = 2
) -> list[Channel]:
    """Return the `requested` bands in that order, or by default the backscatter bands."""
    if requested == ("ALL",) or (not requested and len(channels) == 1):
        return list(channels)
    choices = ", ".join(channel.polarisation or str(k) for k, channel in enumerate(channels, 1))
    backscatter_indices = _find_backscatter_bands(channels)
    if not requested:
        polarised = [k for k in backscatter_indices if channels[k].polarisation]
        if not polarised and len(backscatter_indices) > max_unnamed:
            raise SettingError(
                f"has {len(channels)} bands and names no polarisation; pass `band` {choices} or all"
            )
        return [channels[k] for k in _require_single_time(channels, polarised or backscatter_indices)]
    selected = []
    for name in requested:
        matches = [k for k in backscatter_indices if name == channels[k].polarisation]
        matches = matches or [
            k for k, channel in enumerate(channels) if name in (str(k + 1), channel.name.upper())
        ]
        if not (name and matches):
            raise SettingError(f"has no band {name}; `band` can be {choices} or all")
        selected += _require_single_time(channels, matches)
    return [channels[k] for k in dict.fromkeys(selected)]


def _find_backscatter_bands(channels: Sequence[Channel]) -> list[int]:
    """Return one index for each backscatter band. SNAP often saves the same band on several scales."""
    backscatter_indices: dict[object, int] = {}
    for k, channel in enumerate(channels):
        words = set(name_parsing.split_words(channel.name))
        if words & _ANCILLARY_WORDS:
            continue
        key = (channel.polarisation, frozenset(word for word in words if not name_parsing.parse_scale(word)))
        is_duplicate = (
            channel.polarisation
            and key in backscatter_indices
            and channels[backscatter_indices[key]].name != channel.name
        )
        if not is_duplicate:
            backscatter_indices[k if key in backscatter_indices else key] = k
    return list(backscatter_indices.values()) or list(range(len(channels)))


def _require_single_time(channels: Sequence[Channel], indices: list[int]) -> list[int]:
    """Reject several time steps of a NetCDF variable: their ships would be merged as if simultaneous."""
    name_counts = Counter(channels[k].name for k in indices if channels[k].name and channels[k].polarisation)
    for name, count in name_counts.items():
        if count > 1:
            raise SettingError(f"has {count} bands called {name}; pass `band` with the number of one, or all")
    return indices


def merge_iq_pairs(channels: Sequence[Channel], shape: Pair) -> list[Channel]:
    """Replace each I/Q pair, identified by band names or else by statistics, with one complex band."""
    merged, remaining = [], list(channels)
    while remaining:
        first = remaining.pop(0)
        pair_index = next((k for k, other in enumerate(remaining) if _has_iq_names(first, other)), None)
        if pair_index is None and remaining and _has_iq_statistics(first, remaining[0], shape):
            pair_index = 0
        merged.append(first if pair_index is None else _to_complex(first, remaining.pop(pair_index)))
    return merged


class ComplexStore(Store):
    """Two real bands as one complex one."""

    def __init__(self, real: Channel, imaginary: Channel) -> None:
        self._real, self._imaginary = real, imaginary
        self.is_sequential, self.is_striped = real.store.is_sequential, real.store.is_striped

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        real, imaginary = self._real, self._imaginary
        if real.store is imaginary.store:
            stored = real.store.read_patches([real.number, imaginary.number], window)
        else:
            stored = [part.store.read_patches([part.number], window)[0] for part in (real, imaginary)]
        pixels = allocate_buffer(window.shape, np.dtype(np.complex64), slot)
        (pixels.real, has_real), (pixels.imag, has_imaginary) = map(
            Channel.decode_patch, (real, imaginary), stored
        )
        # One component may equal the no-data value by chance; both rarely do.
        return [(pixels, None if has_real is None or has_imaginary is None else has_real | has_imaginary)]


def _to_complex(first: Channel, second: Channel) -> Channel:
    name = "_".join(
        word for word in name_parsing.split_words(first.name) if word not in _REAL_WORDS | _IMAGINARY_WORDS
    )
    store = ComplexStore(first, second)
    return Channel(store, first.number, np.dtype(np.complex64), first.polarisation, name=name)


def _has_iq_names(first: Channel, second: Channel) -> bool:
    first_words, second_words = (
        set(name_parsing.split_words(re.sub("(?i)in.phase", "i", channel.name)))
        for channel in (first, second)
    )
    if first.polarisation != second.polarisation or first.dtype.kind == "c":
        return False
    differences = [first_words - second_words, second_words - first_words]
    return any(
        bool(real and imaginary) and real <= _REAL_WORDS and imaginary <= _IMAGINARY_WORDS
        for real, imaginary in (differences, differences[::-1])
    )


def _has_iq_statistics(first: Channel, second: Channel, shape: Pair) -> bool:
    """Test for zero mean, equal variance and no correlation, which I and Q have and power and dB lack."""
    if first.dtype != second.dtype or first.physical_dtype.kind not in "if":
        return False
    if first.polarisation != second.polarisation or first.scale or second.scale:
        return False
    patches = sample_patches(_to_complex(first, second), shape, 4)
    values = np.concatenate([np.empty(0), *(patch.compressed() for patch in patches)])
    values = values[values != 0]
    if values.size < 64:
        return False
    # A receiver's DC offset, gain imbalance or a bright coherent target makes the phase non-uniform.
    parts = np.stack([values.real, values.imag])
    offsets = np.median(parts, axis=1, keepdims=True)
    if first.physical_dtype.kind == "i" and abs(offsets).max() < parts.std(axis=1).min() / 2:
        parts -= offsets
    if all(is_iq_component(part[part != 0]) for part in parts):
        return bool(abs(np.corrcoef(np.sign(parts))[0, 1]) < 0.2)
    # The phase of I/Q data is uniform, so its harmonics vanish. They are also tested on the strongest pixels,
    # where two zero-centred dB bands reveal their negative skew.
    phase, magnitude = values / abs(values), abs(values)
    return all(
        abs((subset**harmonic).mean()) < 0.05 + 4 / np.sqrt(subset.size)
        for subset in (phase, phase[magnitude >= np.percentile(magnitude, 90)])
        for harmonic in (1, 2)
    )
