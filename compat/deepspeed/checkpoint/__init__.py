"""DeepSpeed's reshaping classes have no counterpart: a dsbackend checkpoint loads on any layout as it is."""

from deepspeed.checkpoint import utils  # noqa: F401
from deepspeed.checkpoint.constants import *  # noqa: F403
