"""`deepspeed.runtime.config_utils`."""

from dsbackend.helpers.config import (
    dict_raise_error_on_duplicate_keys,
    get_dict_param,
    get_list_param,
    get_scalar_param,
)

__all__ = ["dict_raise_error_on_duplicate_keys", "get_dict_param", "get_list_param", "get_scalar_param"]
