"""`PipelineEngine`: the engine, with `train_batch` and `eval_batch` in place of forward, backward and step."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from dsbackend.checkpointing import non_reentrant_checkpoint
from dsbackend.config import Config
from dsbackend.distributed import control
from dsbackend.engine.agreement import check_same_config
from dsbackend.engine.data import RepeatingLoader
from dsbackend.engine.engine import DeepSpeedEngine
from dsbackend.errors import ConfigError, UsageError
from dsbackend.log import logger
from dsbackend.parallel.pipeline import batch, results
from dsbackend.parallel.pipeline.backward_weight import BackwardWeights
from dsbackend.parallel.pipeline.checker import check
from dsbackend.parallel.pipeline.executor import Executor, Stage
from dsbackend.parallel.pipeline.feed import Feed
from dsbackend.parallel.pipeline.links import Directions, Links, ShapeCache
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.parallel.pipeline.program import Step, build_programs, receiving_early
from dsbackend.parallel.pipeline.repartition import as_groups, repartition
from dsbackend.parallel.pipeline.schedules import DEFAULT_INTERLEAVING, build_schedule, round_robin
from dsbackend.parallel.pipeline.stage import drop_other_stages, split_data_axis
from dsbackend.parallel.pipeline.ties import named_tensors
from dsbackend.zero.passes import ActiveChunk


class PipelineEngine(DeepSpeedEngine):
    """The engine that `initialize` makes for a `PipelineModule`. Every rank makes the same calls to it.

    Args:
        model: This rank's stage.
        config: The loaded config.
        optimizer: As for `initialize`.
        model_parameters: As for `initialize`.
        lr_scheduler: As for `initialize`.
        mpu: None or the module's own grid, because the module's topology decides the groups.
    """

    module: PipelineModule
    training_dataloader: Any
    _more_counters = ("seeded_forwards",)

    def __init__(
        self,
        model: PipelineModule,
        config: Config,
        optimizer: Any = None,
        model_parameters: Iterable[Any] | None = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
    ) -> None:
        grid = model.mpu()
        if mpu not in (None, grid):
            raise ConfigError("A PipelineModule brings its own mpu. Leave mpu out, and give the module a topology.")
        check_same_config(config, model._world)
        split_data_axis(model, config)
        schedule = _choose_schedule(model, config)
        grid.pipeline.connect()  # Cutting the layers anew sends them between stages.
        directions = Directions.of(grid)  # Before the model takes up the device's memory.
        parameters: list[Any] = list(model.parameters() if model_parameters is None else model_parameters)
        if schedule == "interleaved" and len(model.chunks) == 1:
            is_built = hasattr(optimizer, "param_groups")
            parameters = optimizer.param_groups if is_built else as_groups(parameters)
            owners = round_robin(model.num_stages, DEFAULT_INTERLEAVING)
            repartition(model, owners, parameters, has_state=is_built and bool(optimizer.state))
        model.ties.mark()
        if grid.model_parallel_size > 1 or config.expert_parallel.enabled:
            drop_other_stages(model)
        # A stage may have nothing to train, and torch's optimizers refuse an empty list but not an empty group.
        super().__init__(model, config, optimizer, parameters or [{"params": []}], lr_scheduler, grid)

        if config.pipeline.activation_checkpoint_interval:
            model.set_checkpoint_interval(config.pipeline.activation_checkpoint_interval)
        if not config.pipeline.use_reentrant:
            model.activation_checkpoint_func = non_reentrant_checkpoint
        self.grid = grid
        self._directions = directions
        self.pipeline_schedule = schedule
        self.num_stages = model.num_stages
        self.stage_id = model.stage_id
        self.prev_stage, self.next_stage = self.stage_id - 1, self.stage_id + 1
        self.is_pipe_parallel = self.num_stages > 1
        self.is_data_parallel = grid.data_parallel_size > 1
        self.is_model_parallel = grid.model_parallel_size > 1
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None
        self.agg_train_loss: Tensor | None = None
        self.dp_group_loss: Tensor | None = None  # The last batch's loss in this rank's replica alone.
        self.agg_additional_losses: dict[str, Tensor] | None = None
        self._accumulation.forced_boundary = False
        self.reset_activation_shape()

        self._backward_weights = None
        if schedule == "dualpipev" or (schedule == "zero_bubble" and self.stage_id > 0):
            trained = {param for gradient in self.runtime.gradients for param in gradient.bucket.params}
            self._backward_weights = BackwardWeights(model, trained)
            self.runtime.call_on_close(self._backward_weights.remove)
        if self.global_rank == 0:
            logger.info(
                f"pipeline schedule {schedule}; layers are cut at {model.parts} for stages {list(model.owners)}"
            )

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Train on `gradient_accumulation_steps` micro-batches, and update the weights.

        Args:
            data_iter: Yields `(inputs, labels)`. The first and the last stage read it, and must get the same samples.
                It is kept for later calls, so None goes on with the last iterator.

        Returns:
            The mean loss over micro-batches and replicas, on every rank.

        Raises:
            DataExhausted: An iterator ran out. All ranks raise it, and no weights have changed.
        """
        self._require_optimizer().follow_groups()
        if not torch.is_grad_enabled():
            raise UsageError("train_batch needs gradients, and they are turned off here. To evaluate, use eval_batch.")
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        self.module.train()
        self._checkpoints.before_training()
        self.tput_timer.start()
        executor = self._run("train_batch", self.data_iterator, self.micro_batches)

        result = None
        if self.is_last_stage():
            own = results.average(executor.losses).reshape(())
            additional = results.average(executor.additional_losses) if executor.additional_losses else None
            result = own, *results.over_replicas((own, additional), self.mesh)
        self.dp_group_loss, loss, self.agg_additional_losses = self._from_last_stage(result)
        self.agg_train_loss = loss
        self._observer.record_loss(loss)
        self._update(self.micro_batches, None)
        self._after_step(has_updated=True)
        return loss

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Run micro-batches forward only, in eval mode and without gradients.

        Args:
            data_iter: Yields `(inputs, labels)`, on the first and the last stage.
            return_logits: Whether to return the last micro-batch's output too. Only the last stage has it.
            compute_loss: If False, the outputs are returned in place of the losses, on the last stage only.
            reduce_output: "avg" gives the mean over micro-batches and replicas; None gives a list by micro-batch.
            bcast_loss: If False, only the last stage gets the loss.
            num_micro_batches: How many to run. The default is `gradient_accumulation_steps`.

        Returns:
            The result, or None on a stage that does not get it. With `return_logits`, the result and the output.
        """
        self.runtime.check_open()
        if reduce_output is not None and str(reduce_output).lower() != "avg":
            raise ConfigError(f'reduce_output is {reduce_output!r}. It should be "avg" or None.')
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        self.module.eval()
        with torch.no_grad():
            iterator = data_iter if self._reads_data else None
            executor = self._run("eval_batch", iterator, count, computes_loss=compute_loss, keeps_output=return_logits)

        result = executor.losses if self.is_last_stage() else None
        if reduce_output is not None:
            with control.fail_together(self.mesh.world, "average its results", UsageError):
                result = result and results.average(result)
            result = results.over_replicas(result, self.mesh)
        if compute_loss and (bcast_loss or self.settings.monitors.enabled):
            result = self._from_last_stage(result)
        if compute_loss and self.global_rank == 0 and self.monitor.enabled and isinstance(result, Tensor):
            self.monitor.write_events([("Train/Samples/eval_loss", result.mean().item(), self.global_samples)])
        return (result, executor.last_output) if return_logits else result

    def is_first_stage(self) -> bool:
        """Return whether this rank runs the first layer."""
        return self.stage_id == self.module.owners[0]

    def is_last_stage(self) -> bool:
        """Return whether this rank runs the last layer and computes the loss."""
        return self.stage_id == self.module.owners[-1]

    def get_pipeline_parallel_rank(self) -> int:
        """Return this rank's stage."""
        return self.stage_id

    @property
    def micro_batches(self) -> int:
        """The micro-batches in one call of `train_batch`."""
        return self._accumulation.steps

    @property
    def micro_batch_size(self) -> int:
        """The samples in one micro-batch."""
        return self._micro_batch_size

    @property
    def seeded_forwards(self) -> int:
        """How many micro-batches have run. Under `seed_layers` it picks their seeds, so checkpoints keep it."""
        return self.module.active_chunk.num_forwards

    @seeded_forwards.setter
    def seeded_forwards(self, count: int) -> None:
        for chunk in self.module.chunks.values():
            chunk.num_forwards = count

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        """Return the last batch's mean of each of the module's `get_additional_losses`."""
        return self.agg_additional_losses

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        """Have `train_batch` read from a loader. Stages that read no data ignore it.

        Args:
            loader: An iterable of `(inputs, labels)`.
        """
        if self._reads_data:
            self.training_dataloader = loader
            self.data_iterator = iter(loader)

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        """Have `train_batch` read from an iterator. Stages that read no data ignore it.

        Args:
            iterator: Yields `(inputs, labels)`.
        """
        if self._reads_data:
            self.training_dataloader = None
            self.data_iterator = iterator

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Convert each item of the data before the pipeline uses it.

        Args:
            fn: Turns an item into `(inputs, labels)`. On a rank without an iterator it is given None.
        """
        self.batch_fn = fn

    def set_has_attention_mask(self, value: bool) -> None:
        """Record that stages pass a mask on. A mask of any dtype travels as it is, so nothing changes.

        Args:
            value: Kept as `has_attention_mask`.
        """
        self.has_attention_mask = value

    def reset_activation_shape(self) -> None:
        """Say that shapes are about to change, which spares one batch its dummy sends. Every rank calls it."""
        self._shape_caches = {call: ShapeCache(not self.module.dynamic_shape) for call in ("train_batch", "eval_batch")}

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, because a pipeline runs only through `train_batch` and `eval_batch`."""
        raise UsageError("A pipeline's engine has no forward, backward or step. Call train_batch or eval_batch.")

    backward = step = forward

    @property
    def _reads_data(self) -> bool:
        return self.is_first_stage() or self.is_last_stage()

    def _use_training_data(self, dataset: Any) -> None:
        sampler: Any = DistributedSampler(dataset, self.mesh["dp"].size, self.mesh["dp"].rank, shuffle=False)
        self.training_dataloader = loader = self._own_loader(dataset, sampler)
        if self._reads_data:
            self.set_dataloader(RepeatingLoader(loader))

    def _run(self, call: str, iterator: Iterator[Any] | None, count: int, **options: bool) -> Executor:
        module = self.module
        world = self.mesh.world
        is_training = call == "train_batch"
        feed = Feed(iterator, self.batch_fn, self.device)
        fault: Exception | None = None
        try:
            sizes = self.num_stages, count, len(module.chunks)
            programs = _programs(self.pipeline_schedule, *sizes, is_training, self.grid.pipeline.matches_tags)
        except ConfigError as error:  # The count may be wrong on this rank alone, as when its data is empty.
            fault = error
        if self._reads_data and iterator is None and self.batch_fn is None:
            fault = UsageError(
                f"{call} has no data on the first or last stage. Pass it an iterator of (inputs, labels)."
            )
        own_feed = feed if self._reads_data else None
        # The ranks of a transformers model's replica all work on the same samples.
        readers = self.mesh["pp", "sp", "tp"] if module.cut else self.mesh["pp"]
        batch.agree_to_start(world, readers, call, count, own_feed, fault)

        executor = Executor(self._stage(), Links(self._directions, self._shape_caches[call]), feed, **options)
        with batch.ending_all_ranks(self.runtime, lambda: executor.action, self.stage_id), self._memory_advice:
            executor.run(programs[self.stage_id])
            has_run_out = batch.has_any_run_out(world, call, own_feed)
        if has_run_out:
            self.runtime.accumulated.discard()
            batch.raise_exhausted(world, call, count, own_feed)
        return executor

    def _stage(self) -> Stage:
        """The result refers to the engine, so keeping it would make a cycle that delays freeing the engine."""
        has_several_chunks = len(self.module.chunks) > 1
        return Stage(
            module=self.module,
            runtime=self.runtime,
            accumulation=self._accumulation,
            active_chunks={number: self._active_chunk(number) for number in self.module.chunks if has_several_chunks},
            backward_weights=self._backward_weights,
            forward=super().forward,
            scale_loss=self._scaled,
            phase=self._observer.phase,
        )

    def _active_chunk(self, chunk: int) -> ActiveChunk:
        """The gradients that a backward through this chunk alone can reach."""
        layers = map(self.module.module_at, self.module.chunks[chunk].indices)
        own = {tensor for layer in layers for _, tensor in named_tensors(layer)}
        gradients = {gradient for gradient in self.runtime.gradients if not own.isdisjoint(gradient.bucket.params)}
        return ActiveChunk(f"pipeline chunk {chunk}", gradients)

    def _from_last_stage(self, result: Any) -> Any:
        return results.from_stage(result, self.module.owners[-1], self.grid.pipeline)


@lru_cache(maxsize=16)
def _programs(
    name: str, num_stages: int, count: int, chunks_per_stage: int, is_training: bool, matches_tags: bool
) -> list[list[Step]]:
    schedule = build_schedule(name, num_stages, count, chunks_per_stage)
    schedule = schedule if is_training else schedule.forward_only()
    programs = build_programs(schedule)
    check(schedule, programs, is_training)
    return [receiving_early(program) for program in programs] if matches_tags else programs


def _choose_schedule(model: PipelineModule, config: Config) -> str:
    named = config.dsbackend.pipeline_schedule
    needed = model.fixed_schedule or ("interleaved" if len(model.chunks) > 1 else named)
    if needed != named and "pipeline_schedule" in config.dsbackend.model_fields_set:
        advice = (
            f'This {type(model).__name__} has {len(model.chunks)} chunks a stage, for "{needed}". Leave the key out.'
        )
        raise config.error("dsbackend.pipeline_schedule", named, advice)
    return needed
