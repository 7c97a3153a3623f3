"""`deepspeed.utils`."""

# A function has this module's name, and a later import of the module would replace it.
import deepspeed.utils.z3_leaf_module  # noqa: F401
from dsbackend.utils import *  # noqa: F403
