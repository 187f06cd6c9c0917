"""Route tensors that the kernels cannot read directly to the torch operators.

These are tensors that torch is tracing, compiling or vmapping, and meta tensors. Any other input goes
directly to the function, without importing torch.
"""

import functools
import sys
from collections.abc import Callable

import numpy as np

from sarcfar._core.torch.registry import FUNCTIONS


def register_torch_operator[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Let torch trace, compile, export and map `function`, as the operator ``sarcfar::<its name>``.

    Its first argument is the image. `valid` or `footprint` may be an array, and `out` is honoured. All other
    arguments must be numbers, strings, None or sequences of them.
    """
    name, image_keyword = function.__name__, function.__code__.co_varnames[0]
    FUNCTIONS[name] = function

    @functools.wraps(function)
    def route_call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        image = args[0] if args else keywords.get(image_keyword)
        array = args[1] if len(args) > 1 else keywords.get("valid", keywords.get("footprint"))
        if not is_traced(image, array):
            return function(*args, **keywords)
        from sarcfar._core.torch import operators

        return operators.call_operator(name, args, keywords)

    return route_call


def is_traced(image: object, array: object = None) -> bool:
    """Return whether torch is tracing, compiling or vmapping a call on `image` and `array`."""
    # Dynamo can be active only if it has been imported. It also converts NumPy arrays to tensors.
    if type(image) is np.ndarray and "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "vmap"):  # absent, or still being imported by another thread
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    if type(image) is not torch.Tensor and type(image) is not torch.nn.Parameter:
        # such as `torch.export`'s fake tensors
        return isinstance(image, (torch.Tensor, torch.fx.Proxy))
    return (
        torch.jit.is_tracing()
        or torch.overrides.has_torch_function_unary(image)  # as under `make_fx`
        or torch.func.debug_unwrap(image, recurse=False) is not image
        or (type(array) is torch.Tensor and torch.func.debug_unwrap(array, recurse=False) is not array)
        or image.is_meta
    )
