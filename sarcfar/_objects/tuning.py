"""The ship finder's fitted constants. Each heading names the data that its constants were fitted on.

Powers are linear. A *level* is the median clutter power, and a *sigma* is the standard deviation of the cube
root of power over that level, in which speckle is nearly normal. Distances are in samples (see `SampleGrid`)
unless a name says metres. No test split was used. After a change, run
``python -m benchmarks.scene.confidence DATA`` for new `CONFIDENCE` weights.
"""

# Clutter. Fitted on simulated speckle, K clutter and fronts, and SSDD `train`.

OUTLIER_RATIO = 10.0
"""A cell above this multiple of its block's median power is censored from the CFAR ring."""
NOISE_SIGMAS = 3.0
"""Smoothed speckle rarely exceeds this many sigmas."""
SATURATION_SIGMAS = 3.5
"""A saturated pixel counts as at least this many sigmas above the level, however high the level is."""
MIN_SIGMA = 0.03
"""The lower bound of the estimated sigma."""
MIN_CLUTTER_AMPLITUDE = 1.5
"""The lower bound of 8-bit clutter amplitude, below which it is mostly quantization noise."""
MIN_AMPLITUDE_NEAR_SATURATION = 12.0
"""The same bound around a saturated object, since a display stretch also clips the dark values."""
CELL_LOOKS = (1.0, 4.0, 30.0)
"""The cells' equivalent looks: the minimum, the default if the estimate fails, and the maximum."""

# Seeds. Chosen on simulation and SSDD `train` so that they save time and lose no ship.

NEIGHBOURHOOD_RADIUS = 3
"""The radius of a seed's neighbourhood, in cells."""
MIN_NEIGHBOURHOOD_EXCESS = 25.0
"""The minimum sum of the neighbourhood's squared excess over 2 sigmas. Below it, a seed is speckle."""
RIDGE_FRACTION = 0.5
"""Connected cells above this fraction of a seed's power form its ridge. Only a ridge's maximum is a seed."""

# Objects. Fitted on SSDD `train`, the OpenSARShip scenes E792 and 54D0, Los Angeles and simulation.

MAX_GAP = 2
"""Bright samples up to this distance apart are connected."""
REGION_FRACTION = 0.2
"""The region-growing threshold, as a fraction of the smoothed peak over the level, in dB."""
PROMINENCE = 0.1
"""A seed is part of a brighter one if a path between them stays above this fraction of its power."""
MIN_EVIDENCE = 30.0
"""The minimum *evidence*: an object's squared excess over 2 sigmas, summed over its independent samples."""
MIN_PEAK_RATIO = 4.0
"""The minimum ratio of the smoothed peak to the level, unless saturation clips the peak."""
JOINT_TEST_FRACTION = 0.25
"""An object with this fraction of `MIN_EVIDENCE` in one band is tested again in the mean of all bands."""
MIN_AREA = (2.5, 5.0)
"""The minimum area of an object with and without a known pixel size. It does not apply to coarse pixels."""
COARSE_METRES = 20.0
"""From this pixel size up, one pixel can be a whole ship."""
MAX_ELONGATION = 20.0
"""An object with a higher ratio of length to width is an image frame, interference or a pier."""
MAX_LENGTH_METRES = 450.0
"""The maximum ship length: 400 m, plus a margin for measurement error."""
MAX_SHIP_METRES, POINT_TARGET_LENGTH = 400.0, 3.0
"""With coarse pixels the margin is larger: the measured length of a bright point target, in samples."""

# Oriented boxes. Fitted jointly for the minimum mean length error on the two OpenSARShip scenes (unchanged,
# with a rougher sea, and with a dominant scatterer added) and on simulated ships, sharp and blurred.

SIDELOBE = 0.07
"""A point target leaks this fraction of its power, over the squared distance, along its row and column."""
FIRST_SIDELOBE = 0.033
"""The upper bound of that leakage, as a fraction of its power."""
ROTATED_SIDELOBES = (6.0, 24)
"""A sidelobe arm's maximum ratio to the smoothed power of the two perpendicular arms, and its radius."""
SMEAR = (0.14, 7.0)
"""The power fraction and the length of a rolling ship's azimuth smear, which is nearly along the columns."""
EDGE_FRACTION = 0.56
"""The threshold of a ship's edge, as a fraction of its typical power over the level, in dB."""
EDGE_RAMP_WIDTH = 3.1
"""The width, in natural logarithms of power, of the ramp from weight 0 to weight 1."""
MAIN_LOBE = 3.0
"""The radius of the peak's main lobe, which is down-weighted in the ship's typical power."""
FLANK_RAMP = (-0.5, 1.0)
"""The centre and width of the ramp, in the logarithm of power over smoothed power, below which a sample is
only on the flank of a brighter neighbour."""
MIN_FILL = 0.42
"""The box grows only into parts with at least this occupancy."""
STRICT_FIT = (0.8, 0.5, 2.0)
"""`EDGE_FRACTION`, `MIN_FILL` and the maximum gap of the second fit to an object longer than any ship."""
SIDELOBE_FILL = 0.6
"""The occupancy of a bright sample that a sidelobe could explain, so that sidelobes do not split a ship."""
COMPACT_FILL = 0.7
"""A region that fills this fraction of its moment rectangle has no arms and needs no angle search."""
MARGIN = (1.6, 1.0)
"""Samples up to these distances beyond the box's ends and sides still belong to the ship."""
SHARP_RATIO = 1.6
"""An image without blur has at least this ratio of squared second to squared first differences."""
RESOLUTION = 2.6
"""The blur's width is ``RESOLUTION * sqrt(1 / ratio - 1 / SHARP_RATIO)``."""
LENGTH_BLUR = 0.3
"""The fraction of the blur's width that adds to a ship's length. All of it adds to the beam."""
TYPICAL_ELONGATION = 6.5
"""Length over beam in those scenes' AIS records. It determines the width where the blur exceeds the beam."""

# Parts, sidelobes and wakes. Fitted on SSDD `train`, Los Angeles and simulation.

PART_MARGIN = 0.2
"""A weaker object within this fraction of a ship's length or width from its outline is a part of it."""
SIDELOBE_RADIUS = 400.0
"""The maximum distance of a detached sidelobe from its source."""
ARM_LEAK = (0.3, 0.02)
"""A detached sidelobe's maximum fraction of its source's power: over the squared distance, and absolute."""
ARM_WIDTH = 2.5
"""A detached sidelobe lies within this distance of its source's row or column, or points at the source."""
ALONG_ARM = 4.0
"""If it does both, its power limit is multiplied by this."""
MAX_SIDELOBE_FRACTION = 0.5
"""A sidelobe's maximum fraction of its source's peak, with speckle. It matters where both are saturated."""
SPECKLE = 4.0
"""Speckle can add this multiple of the level to a sidelobe."""
SUPPRESSION = (4.0, 30.0)
"""An object lowers the confidence of weaker ones within this many lengths; the cap on the strength ratio."""
WAKE_RATIO = 4.0
"""The minimum ratio of a ship's strength to that of its wake or smear."""
WAKE = (1.0, 0.4)
"""Such a weaker object is a wake if it is within this many ship lengths and below this confidence."""
WAKE_IN_STRETCHED = (2.0, 0.6)
"""The same in an image with a display stretch, where a real ship would also be saturated."""
TRAIL = (1.0, 10.0)
"""At any confidence, a streak is a wake if it points at the ship from within this many lengths, and its
pixels are this many times fainter."""

# Azimuth ghosts. Fitted on Los Angeles, whose ghosts are 22 to 34 dB below their sources, and simulation.

MIN_SOURCE_RATIO = 100.0
"""The minimum ratio of a ghost source's power to the scene's median clutter power."""
GHOST_RATIO = 35.0
"""The minimum ratio of a source to its ghost: 20 dB, less a margin for the speckle of both peaks."""
GHOST_TOLERANCE = (0.02, 100.0)
"""A ghost's position tolerance: a fraction of the ambiguity distance in azimuth, and metres in range."""
GHOST_METRES = (3000.0, 7500.0)
"""The search range of that distance without a product's geometry. It covers C- and X-band radars."""
GHOST_VOTE = (100.0, 150.0, 3, 0.05)
"""An object votes for the offset of each echo this many times brighter, to within these metres. An offset
needs this many votes, and the probability that any offset gets as many by chance must be below this."""

SENTINEL1_IW_GHOSTS = (4300.0, 6300.0, 98.18, 8.0)
"""For a raster that is named as Sentinel-1 IW: the range of that distance over the three sub-swaths, the
orbit's inclination, and the tolerance of the track's heading in degrees."""

# Radio interference. Chosen on simulation, and checked on DSSDD `train`.

INTERFERENCE_STREAK = (2.5, 25.0, 6.0)
"""A streak's minimum elongation, and its maximum angle in degrees to the rows and to a parallel streak."""
INTERFERENCE_CLUSTER = (6, 0.4, 2500.0, 500.0)
"""A cluster has this many parallel streaks, which are this fraction of the objects within these metres. It
includes the other objects of their band within that radius in range and the last distance in azimuth."""

# Confidence. A logistic regression on SSDD `train` and `val`, inshore and offshore, and simulated images.

TYPICAL_SHIP = (250.0, 0.5, 0.7, 3.0, 9.0, 0.06)
"""A typical ship's minimum evidence, fill and evidence fraction, its minimum and maximum elongation, and
the maximum outlier fraction of its clutter."""
STRONG_EVIDENCE = 1500.0
"""Above this evidence there is no minimum elongation, since a boat of a few pixels appears round."""
CONFIDENCE = {
    "constant": -5.61,
    "evidence": 0.71,  # its logarithm
    "contrast": 0.13,  # the logarithm of the object's mean power over the level
    "fill": 5.08,  # the fraction of its oriented box that it fills
    "blur": 0.68,  # a compact echo is smooth, and a patch of clutter is speckled
    "low_elongation": -4.31,  # log(2 / elongation), if positive
    "high_elongation": -1.66,  # log(elongation / 6), if positive
    "typical": 0.49,  # 1 for a `TYPICAL_SHIP`
    "truncated": -5.42,  # 1 if it touches the image's edge, the land mask or no data
    "attached": -1.34,  # 1 if it touches a brighter object
    "suppression": -1.47,  # the logarithm of a neighbour's strength ratio, over 1 + the gap in its lengths
    "outlier_fraction": -7.73,  # the fraction of the surroundings that is too bright for sea clutter
    "grey": -1.54,  # with a display stretch, log(saturation / mean power), unless it is typical
    "grey_peak": -0.76,  # the same for its smoothed peak
    "evidence_fraction": 0.0,  # of its region's evidence that lies in its box; fitted only below
}
"""The log-odds of being a ship that one unit of each feature adds."""
MIN_CONFIDENCE = 0.35
"""In an image whose ships are saturated, an object below this confidence is not reported."""

# Confidence on Sentinel-1. The same regression on DSSDD `train` and simulated faint and small ships.

RADIOMETRIC_METRES = (7.5, 20.0)
"""The range of sample sizes in which these weights apply, unless the image has a display stretch."""
RADIOMETRIC_CONFIDENCE = {
    "constant": -18.09,
    "evidence": 0.56,
    "contrast": 0.91,
    "fill": 10.39,
    "blur": -0.24,
    "low_elongation": -2.67,
    "high_elongation": -5.28,
    "typical": 0.48,
    "truncated": -3.90,
    "attached": -3.47,
    "outlier_fraction": -5.50,
    "evidence_fraction": 7.17,
}
"""They replace `CONFIDENCE` once parts, sidelobes and wakes are classified. Other features have weight 0."""
CLUTTER_CONFIDENCE = 0.2
"""An object below this confidence is rejected. Truncation does not count, since a ship can be at an edge."""
CLUTTER_METRES = (70.0, 120.0)
"""That threshold rises from 0 between these lengths, since DSSDD labels few small or faint boats. A step at
70 m would reject two 80 m ships of OpenSARShip scene 36F7, which is therefore not held out for this rule."""
LAND_PENALTY = (8.0, 0.5, 3.0)
"""Without a land mask, clutter this many dB above the scene's dark areas lowers an object's log-odds by this
much per further dB, up to this limit."""
