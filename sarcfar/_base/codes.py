"""Integer codes for scales and rules, and constants of the kernels. CUDA source receives them as macros."""

# The scale of the pixel values.
AMPLITUDE, INTENSITY, DB = range(3)

# The domain of a rule: power, its natural logarithm, or the unconverted pixel values.
POWER, LOG_POWER, AS_GIVEN = range(3)

# The ring statistic that gives the threshold; `clutter.Rule` has the formulas.
MEAN, GREATEST, SMALLEST, ORDERED, SPREAD, TEXTURE = range(6)

# The columns of a TEXTURE rule's grid per unit of the ring's coefficient of variation.
TEXTURE_STEPS = 128

# A SPREAD threshold is raised by this fraction of |mean|, so that rounding never flags a constant region.
FLAT_MARGIN = 1e-11

# The range of power in which float32 sums neither overflow nor underflow.
SINGLE_LOW, SINGLE_HIGH = 1e-30, 1e30
