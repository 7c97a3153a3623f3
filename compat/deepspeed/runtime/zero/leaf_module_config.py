"""`deepspeed.runtime.zero.leaf_module_config`."""

from dsbackend.config.zero import LeafModule as DeepSpeedZeroLeafModuleConfig

__all__ = ["DeepSpeedZeroLeafModuleConfig"]

DEFAULT_LEAF_MODULE_CLASSES = DeepSpeedZeroLeafModuleConfig().classes
DEFAULT_LEAF_MODULE_NAMES = DeepSpeedZeroLeafModuleConfig().names
DEFAULT_LEAF_MODULE_NAME_SUFFIXES = DeepSpeedZeroLeafModuleConfig().name_suffixes
