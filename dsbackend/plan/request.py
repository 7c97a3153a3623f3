"""From the command's options to a job, its model, and what the search holds fixed."""

from dataclasses import dataclass, replace
from typing import Any

from dsbackend.config import Config, load_config
from dsbackend.config.root import MICRO
from dsbackend.config.source import read_source
from dsbackend.device.current import accelerator_properties
from dsbackend.errors import ConfigError
from dsbackend.plan.finetuning import freeze, with_lora
from dsbackend.plan.hardware import GIB, KNOWN, Hardware, hardware_like, load_hardware
from dsbackend.plan.job import DEFAULT_CONFIG, Choice, Job, Recomputation, plannable, with_keys
from dsbackend.plan.models import Model, load_model
from dsbackend.plan.parts import Parts
from dsbackend.plan.requirements import has_pipeline_plan
from dsbackend.plan.search import Fixed, Search
from dsbackend.plan.tensor_parallel import can_shard_logits


@dataclass(frozen=True)
class Request:
    """The options of `dsbackend plan` that describe a job. None stands for one that is not given."""

    config: str | dict[str, Any] | None = None
    gpus: int = 1
    hardware: str | None = None
    gpu_memory: int | None = None
    host_memory: int | None = None
    gpus_per_node: int | None = None
    node_link: float | None = None
    network_link: float | None = None
    nvme_path: str | None = None
    sequence: int | None = None
    batch: int | None = None
    stage: int | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    sp: int | None = None
    tokens: int | None = None
    recompute: str | None = None
    checkpointing: bool = False
    schedule: str | None = None
    lora: int | None = None
    qlora: int | None = None
    lora_target: tuple[str, ...] = ()
    freeze: tuple[str, ...] = ()
    reference: bool = False

    @property
    def is_one_layout(self) -> bool:
        return None not in (self.stage, self.tp, self.pp, self.tokens, self.recompute or self.checkpointing or None)

    def search(self, model_name: str, varies_layout: bool = True) -> Search:
        """Unless it `varies_layout`, only the stage and the offload are open, and the batch sizes are the config's."""
        raw = plannable(read_source(self.config or DEFAULT_CONFIG)[0])
        config = load_config(raw)
        model = self._model(model_name)
        fixed = self._fixed(config, varies_layout)
        sequence, batch = self.tokens or 0, None
        if varies_layout:
            if self.sequence or not self.tokens:
                model.check_sequence(self.sequence)
            sequence = self.sequence or self.tokens or model.usual_sequence
            fixed = replace(fixed, micro_batch=self._micro_batch(sequence))
            batch = self.batch or config.train_batch_size
            if batch is None and fixed.micro_batch:
                raw = with_keys(raw, {MICRO: fixed.micro_batch})
            elif batch is None:
                batch = self.gpus * (config.train_micro_batch_size_per_gpu or 1)
                batch *= config.gradient_accumulation_steps or 1
            # Full logits on every tensor-parallel rank can cost more than all else. A reference's loss needs them.
            is_open = "vocab_parallel_lm_head" not in config.tensor_parallel.model_fields_set
            if is_open and fixed.tensor != 1 and not self.reference and can_shard_logits(model):
                raw = with_keys(raw, {"tensor_parallel.vocab_parallel_lm_head": True})
        job = Job(
            raw=raw,
            hardware=self._hardware(),
            gpus=self.gpus,
            sequence=sequence,
            batch=batch,
            batch_grows=not (self.batch or config.train_batch_size),
            host_memory=self.host_memory,
            nvme_path=self.nvme_path,
            has_reference=self.reference,
            recomputes_itself=self.checkpointing,
        )
        parts = Parts(model, job.config)
        is_combined = (fixed.pipeline or 1) > 1 and (fixed.tensor or 1) > 1
        if is_combined and not (model.is_made_up or has_pipeline_plan(parts)):
            parts = Parts(replace(model, has_parallel_layers=True), job.config)  # Nothing else could run so.
        return Search(job, parts, fixed)

    def _model(self, name: str) -> Model:
        model = load_model(name)
        if rank := self.qlora or self.lora:
            model = with_lora(model, rank, self.lora_target, has_4bit_base=bool(self.qlora))
        if self.freeze:
            freeze(model, self.freeze)
        return model

    def _micro_batch(self, sequence: int) -> int | None:
        if self.tokens is not None and (self.tokens % sequence or not self.tokens):
            raise ConfigError(
                f"--tokens {self.tokens} is no whole number of sequences of {sequence}. It counts a micro-batch's "
                "tokens before tensor or sequence parallelism divides them."
            )
        return self.tokens and self.tokens // sequence

    def _fixed(self, config: Config, varies_layout: bool) -> Fixed:
        """An option wins over the config, whose degrees, schedule and recomputation are held too if it sets them."""
        given = config.dsbackend.model_fields_set
        is_closed = self.is_one_layout or not varies_layout
        experts = config.expert_parallel

        def degree(option: int | None, own: int) -> int | None:
            if option == 1 < own:
                raise ConfigError(f"An option asks for a degree of 1, and the config for {own}. Make them agree.")
            return option or (own if own > 1 else 1 if is_closed else None)

        own = Recomputation.of(config)
        recompute = own if is_closed or "recompute" in given else None
        if kind := "full" if self.checkpointing else self.recompute:
            recompute = own if kind == own.kind else Recomputation(kind)
        return Fixed(
            stage=self.stage,
            tensor=degree(self.tp, config.tensor_parallel.autotp_size),
            pipeline=degree(self.pp, 1),
            expert=degree(self.ep, experts.autoep_size * experts.enabled),
            sequence=degree(self.sp, config.sequence_parallel_size),
            recompute=recompute,
            schedule=self.schedule
            or (config.dsbackend.pipeline_schedule if is_closed or "pipeline_schedule" in given else None),
            offload=Choice(0) if self.is_one_layout else None,
            varies_groups=not is_closed,
        )

    def _hardware(self) -> Hardware:
        if self.hardware:
            hardware = load_hardware(self.hardware)
        elif gpu := next(accelerator_properties(), None):
            hardware = hardware_like(gpu.name, gpu.total_memory)
        else:
            hardware = KNOWN["h100"].model_copy(update={"memory_gib": 80})
        changes = {
            "memory_gib": self.gpu_memory and self.gpu_memory / GIB,
            "gpus_per_node": self.gpus_per_node,
            "node": self.node_link and hardware.node.model_copy(update={"gb_per_s": self.node_link}),
            "network": self.network_link and hardware.network.model_copy(update={"gb_per_s": self.network_link}),
        }
        return hardware.model_copy(update={key: value for key, value in changes.items() if value is not None})
