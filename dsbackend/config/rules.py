"""Checks that involve more than one key. A key that still says "auto" is never held against another."""

from collections.abc import Iterator

from dsbackend.config.effects import Effect
from dsbackend.config.messages import fault
from dsbackend.config.root import Config
from dsbackend.config.values import unquote

_SPLITTING_PASSES = {"autosp": "sequence_parallel_size", "autotp": "tensor_parallel.autotp_size"}


def contradictions(config: Config) -> Iterator[str]:
    yield from _precision(config)
    yield from _offload(config)
    yield from _recomputation(config)
    yield from _layout(config)
    yield from _overlapped_gathers(config)
    yield from _overlapped_update(config)


def refusals(config: Config) -> Iterator[str]:
    """Yield an error for each key that is refused only with some of its values."""
    passes = config.compile.passes if config.compile.deepcompile else None
    for name in passes or ():
        if name in _SPLITTING_PASSES:
            advice = f"dsbackend lacks this feature: the compiler pass {name}. Use {_SPLITTING_PASSES[name]} instead."
            yield fault("compile.passes", passes, advice)


def _precision(config: Config) -> Iterator[str]:
    fp16 = config.fp16
    bf16 = config.bf16
    if fp16.enabled and bf16.enabled:
        yield fault("fp16.enabled", True, "So is bf16.enabled, and a model has one dtype. Set one of them to false.")

    if fp16.enabled and fp16.loss_scale == 0:
        for name in ("loss_scale_window", "min_loss_scale"):
            if getattr(fp16, name) <= 0:
                yield fault(f"fp16.{name}", getattr(fp16, name), "It should be above 0 for a dynamic loss scale.")

    master_is_open = "bf16.bf16_master_weights_and_grads" in config.auto_keys
    if bf16.enabled and bf16.bf16_optimizer_states and not (bf16.bf16_master_weights_and_grads or master_is_open):
        yield fault("bf16.bf16_optimizer_states", True, "It needs bf16.bf16_master_weights_and_grads to be true too.")

    param_dtype = config.data_types.param_dtype
    if param_dtype not in (None, config.model_dtype) and not config.leaves_dtype_open:
        advice = (
            f"But the fp16 and bf16 sections make the model {config.model_dtype}. Make them agree, or leave it out."
        )
        yield fault("data_types.param_dtype", param_dtype, advice)


def _offload(config: Config) -> Iterator[str]:
    zero = config.zero_optimization
    for name, first_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        section = getattr(zero, name)
        prefix = f"zero_optimization.{name}"
        has_path = section.nvme_path or f"{prefix}.nvme_path" in config.auto_keys
        if zero.stage >= first_stage and section.device == "nvme" and not has_path:
            yield fault(f"{prefix}.device", "nvme", f"Set {prefix}.nvme_path to a folder on that disk.")


def _overlapped_gathers(config: Config) -> Iterator[str]:
    """Stage 0 is refused only with an optimizer, since TRL gives a reference model the policy's config at stage 0."""
    if config.dsbackend.overlap_param_gather and config.zero_optimization.stage == 3:
        advice = "It needs ZeRO stage 1 or 2. Stage 3 always overlaps its all-gathers."
        yield fault("dsbackend.overlap_param_gather", True, advice)


def _overlapped_update(config: Config) -> Iterator[str]:
    zero, options = config.zero_optimization, config.dsbackend
    if not options.overlap_host_update or "zero_optimization.offload_optimizer.device" in config.auto_keys:
        return
    state = zero.offload_optimizer
    is_automatic = state.device == "none" and options.offloads_automatically
    if not (is_automatic or (state.device == "cpu" and state.ratio)):
        advice = 'It needs offload_optimizer on "cpu", with a ratio above 0.'
        yield fault("dsbackend.overlap_host_update", True, advice)
    elif zero.stage == 3 and (zero.offload_param.device == "nvme" or zero.zero_hpz_partition_size > 1):
        advice = (
            'With offload_param on "nvme" or with zero_hpz_partition_size, `step` must wait for the host\'s update.'
        )
        yield fault("dsbackend.overlap_host_update", True, advice)


def _recomputation(config: Config) -> Iterator[str]:
    options = config.dsbackend
    if options.recompute == "none" and "dsbackend.recompute" not in config.auto_keys:
        advice = 'It needs dsbackend.recompute to be "selective" or "full".'
        if options.recompute_offload:
            yield fault("dsbackend.recompute_offload", True, advice)
        if 0 < options.recompute_share < 1:
            yield fault("dsbackend.recompute_share", options.recompute_share, advice)


def _layout(config: Config) -> Iterator[str]:
    for name in ("layout_sequence", "layout_hardware"):
        if (value := getattr(config.dsbackend, name)) and not config.dsbackend.layout:
            yield fault(f"dsbackend.{name}", value, 'It needs dsbackend.layout to be "auto".')


def doubts(config: Config) -> Iterator[str]:
    """Yield a warning for each setting that DeepSpeed accepts, but that is unlikely to do what its author meant."""
    for entry in config.effects:
        if isinstance(entry.value, str) and entry.value.endswith(",") and entry.key != "steps_per_print":
            if entry.effect is Effect.HONOURED:
                yield fault(entry.key, entry.value, "The comma is part of it. If it should not be, quote the value.")
        elif entry.key == "gradient_clipping" and entry.effect is Effect.HONOURED:
            limit = unquote(entry.value)
            if isinstance(limit, bool) or (isinstance(limit, int | float) and limit < 0):
                meaning = f"a limit of {config.gradient_clipping}" if config.gradient_clipping else "no clipping"
                yield fault(entry.key, entry.value, f"That is read as {meaning}. Write the limit, or 0 for none.")

    for name in ("optimizer", "scheduler"):
        if getattr(config, name) is None and any(key.startswith(f"{name}.") for key in config.keys_without_effect):
            yield f"{name} is ignored, because {name}.type names none."
