"""DeepSpeed's `estimate_zero*_model_states_mem_needs*` functions, answered for this engine.

They assume 16-bit weights, Adam and gradient accumulation. Host memory is per node and device memory per GPU.
"""

from math import ceil

import torch
from torch import nn

from dsbackend.config import load_config
from dsbackend.errors import ConfigError
from dsbackend.plan.costs import memory_of
from dsbackend.plan.footprint import Training, footprint_of
from dsbackend.plan.job import DEFAULT_CONFIG, Choice, with_zero
from dsbackend.plan.parallelism import Degrees
from dsbackend.zero.attributes import full_numel
from dsbackend.zero.policy import zero_policy
from dsbackend.zero.units import Block, find_blocks

_ASSUMED_LAYERS, _MAX_LAYERS = 64, 1024
_FP32 = 4


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int]:
    """Estimate the memory for weights, gradients and optimizer state at stage 2.

    Args:
        total_params: The number of parameters.
        num_gpus_per_node: The ranks on each node.
        num_nodes: The number of nodes.
        cpu_offload: Whether optimizer state is offloaded to host memory.
        additional_buffer_factor: A margin by which the host's figure is multiplied.

    Returns:
        The bytes of host memory on each node, and of device memory on each GPU.
    """
    cluster = _Cluster(_made_up(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor)
    return cluster.needs(Choice(2, _device(cpu_offload)), zero_init=False)


def estimate_zero3_model_states_mem_needs(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    cpu_offload_params: bool = True,
    zero_init: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int, int]:
    """Estimate the memory for weights, gradients and optimizer state at stage 3.

    Args:
        total_params: The number of parameters.
        largest_layer_params: The number of parameters in the largest layer.
        num_gpus_per_node: The ranks on each node.
        num_nodes: The number of nodes.
        cpu_offload: Whether optimizer state is offloaded to host memory.
        cpu_offload_params: Whether weights are offloaded as well. It needs `cpu_offload`.
        zero_init: Whether the model is built under `zero.Init`.
        additional_buffer_factor: A margin by which the host's figure is multiplied.

    Returns:
        The bytes of host memory on each node, of device memory on each GPU, and of the largest layer's weights and
        gradients.
    """
    blocks = _made_up(total_params, largest_layer_params)
    choice = Choice(3, _device(cpu_offload), _device(cpu_offload and cpu_offload_params))
    cluster = _Cluster(blocks, num_gpus_per_node, num_nodes, additional_buffer_factor)
    return *cluster.needs(choice, zero_init), 4 * int(largest_layer_params)


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print a model's memory needs at stage 2, with and without offload.

    Args:
        model: The model, which may be on the meta device.
        num_gpus_per_node: The ranks on each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin by which the host's figures are multiplied.
    """
    _Cluster(find_blocks(model), num_gpus_per_node, num_nodes, additional_buffer_factor).show(stage=2)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print a model's memory needs at stage 3, for each choice of offload.

    Args:
        model: The model, which may be on the meta device.
        num_gpus_per_node: The ranks on each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin by which the host's figures are multiplied.
    """
    _Cluster(find_blocks(model), num_gpus_per_node, num_nodes, additional_buffer_factor).show(stage=3)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print the memory needs at stage 2 for a number of parameters, with and without offload.

    Args:
        total_params: The number of parameters.
        num_gpus_per_node: The ranks on each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin by which the host's figures are multiplied.
    """
    _Cluster(_made_up(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor).show(stage=2)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print the memory needs at stage 3 for a number of parameters, for each choice of offload.

    Args:
        total_params: The number of parameters.
        largest_layer_params: The number of parameters in the largest layer.
        num_gpus_per_node: The ranks on each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin by which the host's figures are multiplied.
    """
    blocks = _made_up(total_params, largest_layer_params)
    _Cluster(blocks, num_gpus_per_node, num_nodes, additional_buffer_factor).show(stage=3)


class _Cluster:
    def __init__(self, blocks: list[Block], gpus_per_node: int, num_nodes: int, host_factor: float) -> None:
        if min(gpus_per_node, num_nodes) < 1:
            raise ConfigError(
                f"num_gpus_per_node is {gpus_per_node} and num_nodes {num_nodes}. Each must be 1 or more."
            )
        self._gpus_per_node = gpus_per_node
        self._num_nodes = num_nodes
        self._host_factor = host_factor
        self._sizes = [sum(full_numel(param) for param in block.params) for block in blocks]
        self._blocks = blocks
        self._degrees = Degrees(gpus_per_node * num_nodes)

    def needs(self, choice: Choice, zero_init: bool) -> tuple[int, int]:
        config = load_config(with_zero(DEFAULT_CONFIG, choice))
        policy = zero_policy(config, self._degrees.data)
        training = Training(config, policy, self._degrees.dims, num_states=2, accumulation_steps=2)
        trained = {param: 0 for block in self._blocks for param in block.params if param.requires_grad}
        costs = memory_of(footprint_of(self._blocks, trained, training), training)
        # Without zero.Init every rank first builds the whole model on the host.
        to_build = _FP32 * (max(self._sizes) if zero_init else sum(self._sizes))
        return int(max(costs.host, to_build) * self._gpus_per_node * self._host_factor), costs.state + costs.buffers

    def show(self, stage: int) -> None:
        print(
            f"Weights, gradients and optimizer state of {sum(self._sizes) / 1e6:,.0f}M parameters at ZeRO stage "
            f"{stage}, on {self._num_nodes} node(s) of {self._gpus_per_node} GPU(s). Activations come on top.\n"
            "  per CPU  |  per GPU |   Options"
        )
        offloads = [("cpu", "none"), ("none", "none")]
        for state, weights in [("cpu", "cpu"), *offloads] if stage == 3 else offloads:
            for zero_init in (True, False) if stage == 3 else (False,):
                host, device = self.needs(Choice(stage, state, weights), zero_init)
                options = f"offload_optimizer={state:4}"
                if stage == 3:
                    options = f"offload_param={weights:4}, {options}, zero_init={zero_init:d}"
                print(f" {host / 2**30:7.2f}GB | {device / 2**30:6.2f}GB | {options}")


def _made_up(total: float, largest: float | None = None) -> list[Block]:
    """An empty root, the largest layer, and the rest in equal layers."""
    total, largest = int(total), ceil(total / _ASSUMED_LAYERS) if largest is None else int(largest)
    if not 0 < largest <= total:
        raise ConfigError(f"The model has {total:,} parameters, and its largest layer {largest:,}. That cannot be.")
    count = min(ceil((total - largest) / largest), _MAX_LAYERS)
    sizes = [largest, *((total - largest) // count for _ in range(count))]
    layers = [Block("a layer", None, [nn.Parameter(torch.empty(size, device="meta"))]) for size in sizes]
    return [Block("the root", None), *layers]


def _device(is_offloaded: bool) -> str:
    return "cpu" if is_offloaded else "none"
