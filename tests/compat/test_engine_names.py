"""What trainers use of the engine and its optimizer beside the step, against plain PyTorch."""

import copy
import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend.config import load_config
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.log import logger
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.gradient import Gradient
from tests.support.ranks import run_on_gpu, run_on_ranks, run_on_redirected_ranks


class Generator(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))

    @torch.no_grad()
    def generate(self, value, num_tokens):
        for _ in range(num_tokens):
            value = self(value)
        return value


def start(stage, model=None, **config):
    model = model or Generator()
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_live_parameters": 0}
    config = {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0, "zero_optimization": zero, **config}
    return dsbackend.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)[0]


def inputs(seed, device="cpu"):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)).to(device)


def backward(engine, seed, factor=1.0):
    value = inputs(2 * seed + dist.get_rank(), engine.device).to(engine.get_data_types()[0])
    engine.backward(engine(value).square().mean() * factor)


def weights(model):
    with dsbackend.zero.GatheredParameters(model.parameters()):
        return [param.detach().cpu().clone() for param in model.parameters()]


def after_plain_step(seeds, max_norm=None):
    model = Generator()
    sum(model(inputs(2 * seed + rank)).square().mean() / 2 for seed in seeds for rank in range(2)).backward()
    if max_norm:
        assert nn.utils.clip_grad_norm_(model.parameters(), max_norm) > max_norm
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return weights(model)


def counting(kind, method):
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def time_an_epoch():
    engine = start(2, gradient_accumulation_steps=2)
    for seed in range(8):
        if seed == 4:
            began = time.perf_counter()
        backward(engine, seed)
        time.sleep(0.01)
        engine.step()
    timer = engine.tput_timer
    assert 24 / (time.perf_counter() - began) <= timer.avg_samples_per_sec() <= 24 / 0.04
    assert (timer.micro_step_count, timer.global_step_count) == (8, 4)
    timer.update_epoch_count()
    assert (timer.epoch_count, timer.micro_step_count) == (1, 0)


def test_the_throughput_timer_measures_the_steps_after_the_first_two():
    run_on_ranks(time_an_epoch)


def align_overflow(stage):
    engine = start(stage)
    optimizer = engine.optimizer
    backward(engine, 0, factor=torch.inf if dist.get_rank() else 1.0)
    assert optimizer.check_overflow(external=True)
    engine.step()
    backward(engine, 1)
    assert not optimizer.check_overflow(external=True)
    optimizer.skip_step = True
    engine.step()
    assert (engine.skipped_steps, engine.was_step_applied()) == (2, False)
    backward(engine, 2)
    assert not optimizer.check_overflow()
    engine.step()
    torch.testing.assert_close(weights(engine), after_plain_step([2]))


@pytest.mark.parametrize("stage", range(4))
def test_an_overflow_is_seen_before_the_step_and_a_step_is_skipped_on_request(stage):
    run_on_ranks(align_overflow, stage)


def coalesce(stage):
    engine = start(stage)
    backward(engine, 5)  # Stage 3 records an order that has reductions in it.
    engine.zero_grad()
    with counting(Gradient, "start_reduction") as reductions:
        with engine.coalesce_grad_reduction():
            for seed in range(3):
                backward(engine, seed)
            with pytest.raises(UsageError, match="Leave the context"):
                engine.step()
        assert reductions.call_count == len(engine.runtime.gradients)
    engine.step()
    torch.testing.assert_close(weights(engine), after_plain_step(range(3)))


@pytest.mark.parametrize("stage", range(4))
def test_coalesced_backwards_are_reduced_once(stage):
    run_on_ranks(coalesce, stage)


def clip_by_hand(stage):
    from deepspeed.runtime.utils import clip_grad_norm_, get_weight_norm

    engine = start(stage)
    flat = torch.cat([weight.flatten() for weight in weights(engine)])
    assert get_weight_norm(engine.parameters()) == pytest.approx(flat.norm().item())
    backward(engine, 0)
    clip_grad_norm_(engine.parameters(), 0.05)
    engine.step()
    torch.testing.assert_close(weights(engine), after_plain_step([0], max_norm=0.05))


@pytest.mark.parametrize("stage", [0, 3])
def test_deepspeeds_own_norm_functions_see_an_engines_tensors(stage):
    run_on_redirected_ranks(clip_by_hand, stage)


def generate():
    engine = start(3, hybrid_engine={"enabled": True, "max_out_tokens": 9})
    backward(engine, 0)
    engine.step()
    num_tokens = 2 + 3 * dist.get_rank()  # The ranks need not keep in step.
    with counting(Bucket, "start_unshard") as gathers_in_forward:
        result = engine.module.generate(inputs(0, engine.device), num_tokens)
    gathers_in_forward.assert_not_called()
    plain = Generator()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(after_plain_step([0])), plain.parameters())
    torch.testing.assert_close(result.cpu(), plain.generate(inputs(0), num_tokens))
    assert not any(param.numel() for param in engine.parameters())
    twin = copy.deepcopy(engine.module)
    assert twin.generate.__wrapped__.__self__ is twin
    engine.destroy()
    assert "generate" not in vars(engine.module)


def test_the_hybrid_engine_gathers_once_around_generate():
    run_on_ranks(generate)


def start_with_clients_keys():
    zero = {"stage": 3, "sub_group_size": "auto", "stage3_max_live_parameters": "auto", "mics_shard_size": 1}
    zero["zero_quantized_nontrainable_weights"] = True
    dotted = ("reduce_bucket_size", "stage3_param_persistence_threshold", "stage3_prefetch_bucket_size")
    config = {f"zero_optimization.{key}": 16 for key in dotted}
    config |= {"compile": {"deepcompile": True}, "sparse_gradients": True}
    handler = mock.Mock(level=logging.WARNING)
    with mock.patch.object(logger, "handlers", [handler]):
        engine = start(3, zero_optimization=zero, **config)
        engine.optimizer.quantize_nontrainable_params()
    handler.handle.assert_not_called()
    engine.compile(backend="eager")
    assert engine.is_compiled
    with torch.compiler.set_stance("force_eager"):
        backward(engine, 0)
    engine.step()
    torch.testing.assert_close(weights(engine), after_plain_step([0]))


def test_keys_that_ask_for_speed_or_come_from_a_client_neither_stop_a_job_nor_warn():
    run_on_ranks(start_with_clients_keys)


def test_a_compiler_pass_that_splits_the_work_is_refused():
    with pytest.raises(UnsupportedError, match=r"autosp\. Use sequence_parallel_size"):
        load_config({"compile": {"deepcompile": True, "passes": ["autosp"]}})


def differentiate_a_function_of_the_engine():
    engine = start(2)
    plain = Generator()
    gradient = torch.func.grad(lambda value: engine(value).sum())(inputs(0, engine.device))
    torch.testing.assert_close(gradient.cpu(), torch.func.grad(lambda value: plain(value).sum())(inputs(0)))


def test_the_first_forward_may_run_under_torch_func():
    run_on_ranks(differentiate_a_function_of_the_engine)


def train_tiles():
    plain = Generator()
    with dsbackend.zero.Init(dtype=torch.float32):
        tiles = [
            dsbackend.zero.TiledLinear(
                layer.in_features, layer.out_features, in_splits=3, out_splits=2, init_linear=layer
            )
            for layer in list(plain)[::2]
        ]
    engine = start(3, nn.Sequential(tiles[0], nn.Tanh(), tiles[1]))
    backward(engine, 0)
    engine.step()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(after_plain_step([0])), plain.parameters())
    with torch.no_grad():
        torch.testing.assert_close(engine(inputs(5, engine.device)).cpu(), plain(inputs(5)))


def test_tiled_layers_train_as_the_plain_ones_that_they_copy():
    run_on_ranks(train_tiles)


def convert_to_universal(folder):
    from argparse import Namespace

    from deepspeed.checkpoint import UNIVERSAL_CHECKPOINT_INFO, ds_to_universal

    engine = start(2)
    backward(engine, 0)
    engine.step()
    with pytest.raises(ValueError, match="names no folder"):
        engine.save_checkpoint("")
    engine.save_checkpoint(folder / "old", "a", client_state={UNIVERSAL_CHECKPOINT_INFO: {"size": 3}})
    if dist.get_rank() == 0:
        arguments = Namespace(input_folder=folder / "old/a", output_folder=folder / "new/b")
        ds_to_universal.main(arguments)
        with pytest.raises(RuntimeError, match="not empty"):
            ds_to_universal.main(arguments)
    dist.barrier()
    resumed = start(3, checkpoint={"load_universal": True})
    assert resumed.load_checkpoint(folder / "new")[1][UNIVERSAL_CHECKPOINT_INFO] == {"size": 3}
    torch.testing.assert_close(weights(resumed), after_plain_step([0]))


def test_a_checkpoint_that_was_made_universal_loads(tmp_path):
    run_on_redirected_ranks(convert_to_universal, tmp_path)


def offload_hidden_states(stage):
    from functools import partial

    from torch.utils.checkpoint import checkpoint
    from transformers import GradientCheckpointingLayer

    class Layer(GradientCheckpointingLayer):
        gradient_checkpointing = True

        def __init__(self, inner, is_reentrant):
            super().__init__()
            self.inner = inner
            self._gradient_checkpointing_func = partial(checkpoint, use_reentrant=is_reentrant)

        def forward(self, hidden_states):
            return self.inner(hidden_states)

    plain_call = GradientCheckpointingLayer.__call__
    engine = start(stage, nn.Sequential(*map(Layer, Generator(), (False, True, False))))
    with dsbackend.checkpointing.CheckpointHiddenStatesOffload(min_offload_bytes=0) as offload:
        backward(engine, 0)
        saved = torch.ones(2, requires_grad=True).exp()
    engine.step()
    assert (offload.stats.marked_tensors, offload.stats.offloaded_tensors) == (3, 2), offload.stats
    assert GradientCheckpointingLayer.__call__ is plain_call
    torch.testing.assert_close(weights(engine), after_plain_step([0]))
    with pytest.raises(UsageError, match="changed in place"):
        saved.add_(1).sum().backward()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_inputs_of_checkpointed_layers_wait_on_the_host(stage):
    run_on_gpu(offload_hidden_states, stage)


def read_averaged_gradients(stage):
    engine = start(stage)
    backward(engine, 0)
    with pytest.raises(RuntimeError, match="Inplace update"):
        engine.optimizer.averaged_gradients[0][0].zero_()
    return engine.optimizer.averaged_gradients[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_the_ranks_averaged_gradients_are_the_ranges_of_the_mean(stage):
    got = [torch.cat(ranges) for ranges in zip(*run_on_ranks(read_averaged_gradients, stage), strict=True)]
    moves = zip(Generator().parameters(), after_plain_step([0]), strict=True)
    torch.testing.assert_close(got, [(before.detach() - after).flatten() / 0.1 for before, after in moves])


def use_only_the_kind_of_a_partitioned_weight():
    weight = start(3).module[0].weight
    assert (weight.nelement(), weight.ndimension(), weight.is_signed()) == (0, 2, True)
    assert torch.ones(2, dtype=torch.float64).type_as(weight).dtype == torch.result_type(weight, 1) == torch.float32
    assert weight.new(3).shape == (3,)
    with pytest.raises(UsageError, match="needs the values"):
        weight.type_as(torch.ones(1, dtype=torch.float64)).sum()


def test_calls_that_read_no_values_pass_the_guard_on_a_partitioned_weight():
    run_on_ranks(use_only_the_kind_of_a_partitioned_weight)
