"""Multiplier tables for a false-alarm rate. All backends share these statistics."""

import functools
import math
import numbers
from typing import NamedTuple

import numpy as np

from sarcfar._base import codes
from sarcfar._core.clutter import averaging, correlation
from sarcfar._core.clutter.model import ClutterModel
from sarcfar._core.clutter.rule import Rule, Table
from sarcfar._core.clutter.tail import compute_tail_gain
from sarcfar._core.window import Ring

__all__ = ["Clutter", "ClutterModel", "Rule", "RuleSettings", "check_detector", "make_rule"]

# The ring statistic of each method in Rayleigh clutter.
METHOD_CODES = {"ca": codes.MEAN, "go": codes.GREATEST, "so": codes.SMALLEST, "os": codes.ORDERED}
ROBUST_MEAN = -1  # No kernel computes it; see `array_cfar`.
METHOD_CODES |= {"tm": ROBUST_MEAN, "log": ROBUST_MEAN}

# The exponent of the correlation gain of each method, relative to cell averaging. These and the channel
# exponent in `RuleSettings.build_rule` were fitted on Hann-tapered noise, with rings of 16 to 2,040 cells.
_CORRELATION_WEIGHTS = {"ca": 1, "go": 0.8, "so": 1.7, "os": 1, "tm": 0.9, "log": 0.9}

# The ring statistic and the domain of each distribution under cell averaging.
_DISTRIBUTIONS = {
    "rayleigh": (codes.MEAN, codes.POWER),
    "gaussian": (codes.SPREAD, codes.AS_GIVEN),
    "lognormal": (codes.SPREAD, codes.LOG_POWER),
    "weibull": (codes.SPREAD, codes.LOG_POWER),
    "k": (codes.TEXTURE, codes.POWER),
    "g0": (codes.TEXTURE, codes.POWER),
}
TEXTURED_DISTRIBUTIONS = tuple(name for name, rule in _DISTRIBUTIONS.items() if rule[0] == codes.TEXTURE)

MIN_PFA = 1e-30
MIN_LOOKS, MAX_LOOKS = 0.1, 10_000
MAX_CHANNELS = 4096


class Clutter(NamedTuple):
    """The parameters of an image's clutter that determine the thresholds."""

    looks: float
    correlation: tuple[float, float] = (0.0, 0.0)
    """The correlation of the power of neighbouring rows, and of neighbouring columns."""
    zero_is_fill: bool = False
    channels: int = 1
    """The effective number of independent channels."""
    texture: float | None = None
    """For the K and G0 distributions, 1 / shape of the texture, if it is known."""
    tail_quantiles: tuple[float, float, float] | None = None
    """See `ClutterModel`."""
    nodata: float | None = None
    """The undeclared fill value of a dB image."""
    fade_correlation: float = 0.0
    """See `ClutterModel`."""

    @classmethod
    def from_looks(cls, looks: float | str, channels: int = 1) -> "Clutter":
        """Validate the `looks` argument."""
        if not (_is_number(looks) and MIN_LOOKS <= float(looks) <= MAX_LOOKS):
            raise ValueError(
                f"looks must be between {MIN_LOOKS} and {MAX_LOOKS}, or 'auto' or a ClutterModel if the "
                f"function takes an image; got {looks!r}"
            )
        return cls(float(looks), channels=channels)

    @classmethod
    def from_model(cls, model: ClutterModel, distribution: str, channels: int = 1) -> "Clutter":
        """Validate `model` for `distribution` and `channels`. The caller applies its fill value."""
        pair, tail, texture = tuple(model.correlation), model.tail_quantiles, model.texture
        fade = model.fade_correlation
        requirements = {
            "correlation must be two numbers from 0 to below 1": len(pair) == 2
            and all(_is_number(value) and 0 <= value < 1 for value in pair),
            "fade_correlation must be from 0 to below 1": _is_number(fade) and 0 <= fade < 1,
            "tail_quantiles must be None or three increasing positive numbers": tail is None
            or (len(tail) == 3 and all(map(_is_number, tail)) and 0 < tail[0] < tail[1] < tail[2]),
            "fill_value must be None or a finite number": model.fill_value is None
            or _is_number(model.fill_value),
            "channels must be None or a positive integer": model.channels is None
            or (isinstance(model.channels, numbers.Integral) and model.channels >= 1),
            "texture must be None or at least 0": texture is None or (_is_number(texture) and texture >= 0),
            "texture requires clutter 'k' or 'g0'": texture is None or distribution in TEXTURED_DISTRIBUTIONS,
        }
        for requirement, is_met in requirements.items():
            if not is_met:
                raise ValueError(f"ClutterModel.{requirement}; got looks={model!r}")
        return cls.from_looks(model.looks, min(model.channels or channels, channels))._replace(
            correlation=(pair[0], pair[1]),
            texture=texture,
            fade_correlation=fade,
            tail_quantiles=None if tail is None or channels > 1 else (tail[0], tail[1], tail[2]),
        )

    def to_model(self, has_channels: bool) -> ClutterModel:
        """Return the public form of these parameters."""
        fill_value, channels = (
            0.0 if self.zero_is_fill else self.nodata,
            self.channels if has_channels else None,
        )
        return ClutterModel(
            self.looks,
            self.correlation,
            self.tail_quantiles,
            fill_value,
            channels,
            self.texture,
            self.fade_correlation,
        )


class RuleSettings(NamedTuple):
    """The validated settings that determine a rule."""

    method: str
    clutter: str
    pfa: float
    rank: float
    factor: float | None
    lower_rank: float = 0.0
    """For ``method="tm"``, the fraction of the smallest cells that is discarded."""

    @classmethod
    def from_arguments(
        cls, method: str, clutter: str, pfa: float, rank: float | tuple[float, float], factor: float | None
    ) -> "RuleSettings":
        """Validate the arguments of a public function."""
        check_detector(method, clutter)
        if not (_is_number(pfa) and MIN_PFA <= pfa < 1):
            raise ValueError(f"pfa must be below 1 and at least {MIN_PFA}, got {pfa!r}")
        lower_rank = 0.0
        if isinstance(rank, tuple | list):
            if (
                method != "tm"
                or len(rank) != 2
                or not (all(map(_is_number, rank)) and 0 <= rank[0] < rank[1])
            ):
                raise ValueError(f"rank={rank!r} must be (low, high) with 0 <= low < high, and method='tm'")
            lower_rank, rank = rank
        if not (_is_number(rank) and 0 < rank <= 1):
            raise ValueError(f"rank must be a fraction above 0 and at most 1, got {rank!r}")
        if factor is not None and not (
            _is_number(factor) and (factor > 0 or _DISTRIBUTIONS[clutter][0] == codes.SPREAD)
        ):
            raise ValueError(
                f"factor must be a finite number, and above 0 as a multiplier of power; got {factor!r}"
            )
        factor = None if factor is None else float(factor)
        return cls(method, clutter, float(pfa), float(rank), factor, float(lower_rank))

    @property
    def statistic(self) -> int:
        return METHOD_CODES[self.method] if self.clutter == "rayleigh" else _DISTRIBUTIONS[self.clutter][0]

    @property
    def domain(self) -> int:
        return _DISTRIBUTIONS[self.clutter][1]

    @property
    def uses_tail(self) -> bool:
        """Whether a fitted tail changes the multipliers. The other distributions define their own tail."""
        return self.clutter == "rayleigh" and self.factor is None

    def check_channels(self, channels: int) -> None:
        """Raise `ValueError` if this rule cannot sum `channels` channels."""
        if self.statistic == codes.SPREAD:
            raise ValueError(
                f"clutter={self.clutter!r} has no power level to normalize a channel by; with channel_axis, "
                "use clutter 'rayleigh', 'k' or 'g0'"
            )
        if not 1 <= channels <= MAX_CHANNELS:
            raise ValueError(f"channel_axis must have 1 to {MAX_CHANNELS} channels, got {channels}")

    def build_rule(self, ring: Ring, clutter: Clutter) -> Rule:
        """Build the rule for `ring` in `clutter`."""
        looks = 1.0 if self.statistic == codes.SPREAD else clutter.looks
        rule = build_independent_rule(self, ring.cells, looks, clutter.channels)
        if self.factor is None and clutter.texture is not None:
            from sarcfar._core.clutter.texture import design_texture_rule

            rule = design_texture_rule(ring.cells, self.pfa, looks, self.clutter, clutter.channels).to_rule(
                clutter.texture
            )
        if clutter.tail_quantiles is not None and self.uses_tail:
            gain = compute_tail_gain(clutter.tail_quantiles, self.pfa, looks)
            if self.statistic == codes.ORDERED:  # The level is also a quantile of that distribution.
                gain /= compute_tail_gain(clutter.tail_quantiles, max(1 - self.rank, 1 / ring.cells), looks)
            rule = rule.apply_gain(gain)
        if self.factor is not None or not any(clutter.correlation):
            return rule
        in_fades = clutter.correlation[0], max(clutter.correlation[1], clutter.fade_correlation)
        if rule.has_squares:
            return correlation.adjust_for_effective_cells(rule, ring, in_fades)
        # Each channel is normalized by a separate ring, so the effective looks grow far slower than the
        # channel count.
        compute_gains = functools.partial(
            correlation.compute_gains, pfa=self.pfa, looks=looks * clutter.channels**0.4
        )
        gains = compute_gains(ring, clutter.correlation)
        if in_fades != clutter.correlation:
            # Fades do not correlate the ring with the cell under test, so their gain uses a wide guard.
            distant = ring._replace(guard_cols=ring.guard_cols + 16, outer_cols=ring.outer_cols + 16)
            if distant.cells == ring.cells:  # a profile
                gains = gains * compute_gains(distant, in_fades) / compute_gains(distant, clutter.correlation)
        return rule.apply_gain(gains ** _CORRELATION_WEIGHTS[self.method])


def check_detector(method: str, clutter: str) -> None:
    """Raise `ValueError` for an unknown `method` or `clutter`, or an unsupported combination."""
    for name, value, choices in (("method", method, METHOD_CODES), ("clutter", clutter, _DISTRIBUTIONS)):
        if not (isinstance(value, str) and value in choices):
            hint = (
                "write it in lower case"
                if str(value).lower() in choices
                else f"use {', '.join(map(repr, choices))}"
            )
            raise ValueError(f"{name}={value!r} is not known; {hint}")
    if method != "ca" and clutter != "rayleigh":
        raise ValueError(
            f"method={method!r} with clutter={clutter!r} is not supported; methods other than 'ca' require "
            "clutter 'rayleigh', and 'gaussian', 'lognormal', 'weibull', 'k' and 'g0' require method 'ca'"
        )


def make_rule(
    cells: int, method: str, clutter: str, *, pfa: float, looks: float, rank: float, factor: float | None
) -> Rule:
    """Validate the settings, and return their rule for rings of up to `cells` independent cells."""
    return build_independent_rule(
        RuleSettings.from_arguments(method, clutter, pfa, rank, factor),
        cells,
        Clutter.from_looks(looks).looks,
        1,
    )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def compute_ranks(cells: int, rank: float) -> Table:
    """Return ceil(`rank` N) for N from 0 to `cells`, robust to 0.55 * 100 = 55.00000000000001."""
    return np.maximum(np.ceil(rank * np.arange(cells + 1) * (1 - 1e-14)), 1)


@functools.lru_cache(maxsize=16)
def build_independent_rule(settings: RuleSettings, cells: int, looks: float, channels: int) -> Rule:
    """Build the rule for rings of up to `cells` independent cells.

    With several channels, the mean of each one's power over its threshold exceeds 1 at the design rate.
    """
    statistic, domain, pfa = settings.statistic, settings.domain, settings.pfa
    ranks = compute_ranks(cells, settings.rank) if statistic == codes.ORDERED else None
    if settings.factor is not None:
        table = np.full(cells + 1, settings.factor)
        table[0] = np.nan
        return Rule(codes.MEAN if statistic == codes.TEXTURE else statistic, domain, table, ranks)

    # These modules are imported lazily, since importing SciPy's solvers would slow down every startup.
    if statistic == codes.TEXTURE:
        from sarcfar._core.clutter.texture import design_texture_rule

        return design_texture_rule(cells, pfa, looks, settings.clutter, channels).rule
    if statistic == codes.SPREAD:
        from sarcfar._core.clutter.spread import compute_gumbel_factors, compute_normal_factors

        compute_factors = compute_gumbel_factors if settings.clutter == "weibull" else compute_normal_factors
        return Rule(statistic, domain, compute_factors(cells, pfa))
    if channels > 1:
        gains = averaging.compute_multiplier_table(
            cells, pfa, looks, channels
        ) / averaging.compute_multiplier_table(cells, pfa, looks)
        return build_independent_rule(settings, cells, looks, 1).apply_gain(gains)
    if statistic == codes.MEAN:
        return Rule(statistic, domain, averaging.compute_multiplier_table(cells, pfa, looks))
    if statistic == ROBUST_MEAN:
        from sarcfar._core.clutter.levels import compute_robust_multipliers

        fractions = None if settings.method == "log" else (settings.lower_rank, settings.rank)
        return Rule(statistic, domain, compute_robust_multipliers(cells, pfa, looks, fractions))
    from sarcfar._core.clutter import order_statistics

    if ranks is not None:
        return Rule(statistic, domain, order_statistics.compute_ordered_multipliers(ranks, pfa, looks), ranks)
    tables = order_statistics.compute_half_ring_tables(
        cells, pfa, looks, greatest=statistic == codes.GREATEST
    )
    return Rule(statistic, domain, *tables)
