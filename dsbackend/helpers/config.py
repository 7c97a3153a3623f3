"""Reading a config's dict by hand, for programs that keep keys of their own in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dsbackend.errors import ConfigError


def get_scalar_param(param_dict: Mapping[str, Any], param_name: str, param_default_value: Any) -> Any:
    """Return a key's value, or the default if the key is absent."""
    return param_dict.get(param_name, param_default_value)


get_list_param = get_dict_param = get_scalar_param


def dict_raise_error_on_duplicate_keys(ordered_pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.load`, which would keep the last of a key's values."""
    if repeated := [key for key, count in Counter(key for key, _ in ordered_pairs).items() if count > 1]:
        raise ConfigError(f"The config has these keys more than once: {repeated}. Keep one of each.")
    return dict(ordered_pairs)
