"""The weight formats and gradient reducers that ZeRO chooses from.

The lists are apart from the base classes, so that a subclass in a file of its own makes no import circle.
"""

from torch import Tensor

from dsbackend.config.zero import ZeroOptimization
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.fp8_weights import Fp8Weights
from dsbackend.zero.quantized_gradients import QuantizedGradients
from dsbackend.zero.quantized_weights import QUANTIZED
from dsbackend.zero.reducers import GradientReducer
from dsbackend.zero.weight_formats import PLAIN, WeightFormat

WEIGHT_FORMATS = [Fp8Weights(), QUANTIZED, PLAIN]  # The first that accepts a parameter holds it.
GRADIENT_REDUCERS = [QuantizedGradients(), GradientReducer()]  # The first that accepts a bucket reduces it.


def format_of(param: Tensor, config: ZeroOptimization) -> WeightFormat | None:
    """None for a parameter that no bucket can hold. It keeps its dtype, and every rank has all of it."""
    return next((candidate for candidate in WEIGHT_FORMATS if candidate.accepts(param, config)), None)


def reducer_for(bucket: Bucket, config: ZeroOptimization) -> GradientReducer:
    return next(reducer for reducer in GRADIENT_REDUCERS if reducer.accepts(bucket, config))
