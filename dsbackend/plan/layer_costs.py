"""The time and the activations of one part of a model, on one rank, for one micro-batch."""

from dataclasses import dataclass, fields

import torch

from dsbackend.parallel.moe.stacked import count_chunks
from dsbackend.parallel.sequence.ring import choose_ring_size
from dsbackend.patching.transformers import head_counts
from dsbackend.plan.job import Job
from dsbackend.plan.parallelism import Degrees
from dsbackend.plan.parts import Part, Parts
from dsbackend.plan.transfers import Ranks, Transfer
from dsbackend.plan.work import Product, Work
from dsbackend_kernels.losses.linear import chunk_rows

_ATTENTION_BACKWARD = 2.5  # It computes the scores again, and four products for their gradients.
_ELEMENTWISE_BACKWARD = 1.5  # The traffic of backward, for each byte of forward.
_QUERY_TILE = 128
_FUSED_PASSES = 3  # A fused kernel reads and writes its widest tensor about so often.
_CALLS_OF_A_COLLECTIVE = 6
# The loss has the logits in fp32, their log-softmax and the gradients of both.
_LOSS_PEAK, _LOSS_TRAFFIC = 12, 40


@dataclass
class LayerCost:
    """Seconds and bytes. Communication is what computation does not hide."""

    forward: float = 0
    backward: float = 0
    again: float = 0  # What recomputation adds to backward.
    exchange: float = 0  # Tensor, sequence and expert parallelism.
    forward_exchange: float = 0  # The part of that which one forward has.
    host: float = 0
    forward_host: float = 0
    offload: float = 0
    saved: float = 0
    on_host: float = 0
    deferred: float = 0  # What a backward-input leaves for its backward-weight.
    loss: float = 0  # The part of `saved` that the loss has, and frees first.
    # At the peak of a backward, on top of what was saved. Of several layers, the largest counts.
    layer_working: float = 0
    loss_working: float = 0

    @property
    def working(self) -> float:
        return max(self.layer_working - self.loss, self.loss_working)

    def add(self, other: "LayerCost", times: int) -> None:
        largest = max(self.layer_working, other.layer_working)
        for name in _FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name) * times)
        self.layer_working = largest


_FIELDS = [each.name for each in fields(LayerCost)]


def layer_cost(
    job: Job, parts: Parts, part: Part, degrees: Degrees, micro_batch: int, recompute: str, is_offloaded: bool
) -> LayerCost:
    return _Layer(job, parts, part, degrees, micro_batch).cost(recompute, is_offloaded)


def _gradients(product: Product) -> int:
    return product.needs_input_grad + product.weight.requires_grad


class _Layer:
    def __init__(self, job: Job, parts: Parts, part: Part, degrees: Degrees, micro_batch: int) -> None:
        options = job.config.dsbackend
        self._job = job
        self._parts = parts
        self._part = part
        self._degrees = degrees
        self._hardware = job.hardware
        self._itemsize = parts.dtype.itemsize
        self._bandwidth = job.hardware.memory_gb_per_s * 1e9
        self._tokens = micro_batch * job.sequence / degrees.sequence
        self._cuts = parts.cuts(degrees.tensor)
        self._is_compiled = options.compile and part.is_block
        kernels = options.fused_kernels if isinstance(options.fused_kernels, bool) else tuple(options.fused_kernels)
        works, self._kernels = parts.works(kernels, self._is_compiled)
        self._works = {module: works[module] for module in part.modules if module in works}
        # The tensor-parallel ranks divide a block's input, and the tokens that they send to experts.
        self._input = self._tokens * parts.model.hidden_size * self._itemsize
        self._input /= degrees.tensor if part.modules and part.modules[0] in self._cuts.on_sequence else 1
        self._cost = LayerCost()
        self._calls = 0.0
        self._attention = self._products = 0.0  # Seconds of forward.
        self._last_product = 0.0
        self._attention_outputs = self._product_outputs = 0.0  # Bytes.

    def cost(self, recompute: str, is_offloaded: bool) -> LayerCost:
        cost = self._cost
        if not self._tokens:
            return cost
        for module, work in self._works.items():
            has_experts = any(product.experts for product in work.products)
            share = 1 / (self._degrees.tensor if has_experts and self._degrees.expert > 1 else 1)
            tokens = self._tokens * (share if has_experts else 1 / self._cuts.activations.get(module, 1))
            before = cost.forward
            for product in work.products:
                self._multiply(product, self._tokens * share)
            if work.is_last:
                self._last_product = cost.forward - before
            if has_experts:
                self._dispatch(work, tokens, cost.forward - before)
            self._run_elementwise(work, tokens)
            if work.attention:
                self._attend(work, tokens)
        self._exchange_among_tensor_ranks()
        if self._parts.model.head in self._part.modules:
            self._score()
        has_backward = cost.backward > 0
        cost.forward_host = self._calls * self._hardware.launch_us * 1e-6
        cost.host = cost.forward_host * (1 + has_backward)  # Backward has twice the operators, and no Python.
        cost.exchange += cost.forward_exchange
        if not has_backward:
            cost.exchange = cost.forward_exchange
        elif recompute != "none":
            self._recompute(recompute == "selective", is_offloaded)
        return cost

    def _multiply(self, product: Product, tokens: float) -> None:
        inputs = product.inputs / self._cuts.inputs.get(product.weight, 1)
        outputs = product.outputs / self._cuts.outputs.get(product.weight, 1)
        rows = tokens * product.rows
        weights = inputs * outputs * (product.experts / self._degrees.expert or 1)
        speed = self._hardware.rates(self._itemsize).products
        moved = (rows * (inputs + outputs) + weights) * self._itemsize
        casts = 0.0
        if self._job.config.quantization.subchannel.enabled and self._part.is_block:
            speed = self._hardware.fp8_tflops or self._hardware.single.products
            casts = moved  # Each operand is read for its scale, and cast.
        if self._parts.is_packed(product.weight):
            casts += weights * (0.5 + self._itemsize)
        seconds = self._hardware.product_seconds(2 * rows * inputs * outputs / (speed * 1e12), moved / self._bandwidth)
        seconds += casts / self._bandwidth
        self._cost.forward += seconds
        self._cost.backward += seconds * _gradients(product)
        self._cost.deferred += rows * (inputs + outputs) * self._itemsize * product.weight.requires_grad
        self._products += seconds
        self._product_outputs += rows * outputs * self._itemsize

    def _run_elementwise(self, work: Work, tokens: float) -> None:
        traffic, calls = work.traffic, work.calls
        if work.is_fused or self._is_compiled:
            traffic = min(traffic, _FUSED_PASSES * work.widest * self._itemsize)
            calls = min(calls, 1 if self._is_compiled else 6)
        seconds = tokens * traffic / self._bandwidth
        self._calls += calls
        self._cost.forward += seconds
        self._cost.backward += seconds * _ELEMENTWISE_BACKWARD * work.has_backward
        self._cost.saved += tokens * (work.saved + work.scores * self._job.sequence)
        # Backward holds the gradients of the widest operator's output and inputs, less what it has freed.
        gradients = tokens * 2 * work.widest * self._itemsize * work.has_backward
        self._cost.layer_working = max(self._cost.layer_working, gradients)

    def _attend(self, work: Work, tokens: float) -> None:
        config = self._parts.model.config
        is_causal = config is None or (self._parts.model.head is not None and "Masked" not in str(config.architectures))
        keys = self._job.sequence / (2 if is_causal else 1)
        seconds = tokens * work.attention * keys / (self._hardware.rates(self._itemsize).attention * 1e12)
        seconds += tokens * (work.attended + work.keys) * self._itemsize / self._bandwidth
        if speed := self._hardware.keys_gb_per_s:  # So heads that share their keys are faster.
            seconds += tokens / _QUERY_TILE * keys * work.keys * self._itemsize / (speed * 1e9)
        self._cost.forward += seconds
        self._cost.backward += seconds * _ATTENTION_BACKWARD * work.has_backward
        self._attention += seconds
        self._attention_outputs += tokens * work.attended / 2 * self._itemsize
        degree, tensor = self._degrees.sequence, self._degrees.tensor
        if degree == 1:
            return
        heads, key_heads = (count or degree * tensor for count in head_counts(config))
        asked = self._job.config.dsbackend.ring_size
        ring = choose_ring_size(degree, max(heads // tensor, 1), max(key_heads // tensor, 1), asked)
        ranks = Ranks(self._hardware, degree, tensor)
        exchanged = tokens * (work.attended + work.keys) * self._itemsize
        all_to_alls = 2 * ranks.all_to_all(exchanged / 2).seconds + 4 * exchanged / self._bandwidth
        ring_ranks = Ranks(self._hardware, ring, tensor * degree // ring)
        passed = Transfer().plus(ring_ranks.send(tokens * work.keys * self._itemsize), ring - 1)
        self._cost.forward_exchange += all_to_alls + passed.exposed(seconds)
        # The keys go round again, and their gradients in fp32.
        self._cost.exchange += all_to_alls + Transfer().plus(passed, 3).exposed(seconds * _ATTENTION_BACKWARD)
        self._cost.saved += tokens * work.attended / 2 * self._itemsize  # The output is kept in both layouts.
        self._calls += _CALLS_OF_A_COLLECTIVE * (4 + 3 * (ring - 1))

    def _dispatch(self, work: Work, tokens: float, computation: float) -> None:
        """Routing is taken to be even. The first chunk's dispatch and the last one's combine hide behind nothing."""
        if self._degrees.expert == 1:
            return
        product = work.products[0]
        chunks = max(count_chunks(product.experts // self._degrees.expert), 2)
        ranks = Ranks(self._hardware, self._degrees.expert, 1)
        each = ranks.all_to_all(tokens * product.rows * product.inputs * self._itemsize / chunks)
        others = Transfer().plus(each, 2 * (chunks - 1))
        self._cost.forward_exchange += 2 * each.seconds + others.exposed(computation)
        self._cost.exchange += 2 * each.seconds + others.exposed(2 * computation)
        self._calls += chunks * (12 + 2 * _CALLS_OF_A_COLLECTIVE)

    def _exchange_among_tensor_ranks(self) -> None:
        """Forward waits for its collectives. Backward's reductions run beside the weights' gradients."""
        ranks = Ranks(self._hardware, self._degrees.tensor, 1)
        for module in self._part.modules:
            if module not in self._cuts.reduced and module not in self._cuts.gathered:
                continue
            half, gather = (
                ranks.ring(self._tokens * table[module] * self._itemsize) if module in table else Transfer()
                for table in (self._cuts.reduced, self._cuts.gathered)
            )
            self._cost.forward_exchange += 2 * half.seconds + gather.seconds
            self._cost.exchange += half.seconds + gather.seconds + half.exposed(self._products / 4)
            self._calls += 4 * _CALLS_OF_A_COLLECTIVE

    def _score(self) -> None:
        """The loss. A job with a reference model computes its own from the logits."""
        model = self._parts.model
        logits = self._tokens * model.vocabulary / (self._degrees.tensor if self._cuts.shards_logits else 1)
        kernels = set() if self._job.has_reference else self._kernels
        is_split = model.head is not None and any(self._cuts.parts(param) > 1 for param in model.head.parameters())
        traffic, peak, saved = logits * _LOSS_TRAFFIC, logits * _LOSS_PEAK, logits * 4
        if "linear_cross_entropy" in kernels and not is_split:
            like_the_head = torch.empty(model.vocabulary, 0, device="meta" if self._hardware.is_gpu else "cpu")
            chunk = min(logits, chunk_rows(like_the_head) * model.vocabulary)
            gradient = model.vocabulary * model.hidden_size * (4 if chunk < logits else self._itemsize)
            saved = gradient * any(param.requires_grad for param in self._part.params)
            traffic, peak = 3 * logits * self._itemsize, saved + chunk * self._itemsize
        elif self._cuts.shards_logits or "cross_entropy" in kernels:
            saved = logits * self._itemsize
            traffic, peak = 3 * saved, 2 * saved
        self._cost.forward += traffic / self._bandwidth / 3
        self._cost.backward += traffic / self._bandwidth * 2 / 3
        self._cost.saved += saved
        self._cost.loss, self._cost.loss_working = saved, peak - saved

    def _recompute(self, is_selective: bool, is_offloaded: bool) -> None:
        """Selective recomputation keeps attention's output, and those of the products that do half of the work."""
        cost = self._cost
        kept = self._attention_outputs + self._product_outputs / 2 if is_selective else 0
        cost.again = cost.forward - (self._attention + self._products / 2 if is_selective else self._last_product)
        cost.exchange += cost.forward_exchange
        # Outside the compiler, every operator of a selective block passes through Python twice more.
        cost.host += cost.forward_host * (3 if is_selective and not self._is_compiled else 1.3)
        cost.layer_working += max(cost.saved - kept, 0)
        cost.saved = kept + self._input * (not is_offloaded)
        if is_offloaded:
            seconds = 2 * self._input / (self._hardware.pcie_gb_per_s * 1e9)
            cost.on_host = self._input
            cost.offload = Transfer(seconds, 0.9 * seconds).exposed(cost.forward + cost.backward)
