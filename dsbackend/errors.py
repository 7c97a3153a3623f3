"""The errors that dsbackend raises on purpose, one class per cause."""


class DsbackendError(Exception):
    """Base class. The message names the cause and a way out."""


class ConfigError(DsbackendError, ValueError):
    """A config, or an argument that stands in for one, cannot be run."""


class UnsupportedError(DsbackendError, NotImplementedError):
    """A DeepSpeed feature that dsbackend does not have was asked for."""


class UsageError(DsbackendError, RuntimeError):
    """The API was called in an order or a state in which it cannot give a right result."""


class MisuseAssertionError(UsageError, AssertionError):
    """A `UsageError` that DeepSpeed raises with `assert`, so that programs may catch it as either."""


class CommunicationError(DsbackendError, RuntimeError):
    """Another rank died, did not answer, or is doing something else."""


class DivergenceError(DsbackendError, RuntimeError):
    """Step after step has gradients that are not finite, so training cannot go on."""


class CheckpointError(DsbackendError, RuntimeError):
    """A checkpoint could not be written, or is missing, damaged or made for another model."""


class CheckpointArgumentError(CheckpointError, ValueError):
    """The directory that a save was given is not the path of one."""


class OffloadError(DsbackendError, RuntimeError):
    """The folder for disk offload cannot hold the state, or reading or writing it failed."""
