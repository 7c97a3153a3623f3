"""Accelerate, Lightning's Trainer and Fabric, against a plain PyTorch loop on the whole batch."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.support.integration_ranks import ADAM, auto_config, run_client, run_client_on_gpu, stage_of, weights
from tests.support.ranks import DEVICE

slow = pytest.mark.slow
STEPS, ACCUMULATION, BATCH = 4, 2, 2
ROWS = torch.randn(STEPS * ACCUMULATION * BATCH * 2, 7, generator=torch.Generator().manual_seed(0))


class Network(nn.Sequential):
    def __init__(self, seed=0):
        import deepspeed

        super().__init__(nn.Linear(7, 13), nn.GELU(), nn.LayerNorm(13), nn.Linear(13, 7))
        generator = torch.Generator().manual_seed(seed)
        with deepspeed.zero.GatheredParameters(self.parameters(), modifier_rank=0), torch.no_grad():
            for param in self.parameters():
                param.copy_(torch.randn(param.shape, generator=generator, device="cpu"))

    def forward(self, rows):
        return nn.functional.mse_loss(super().forward(rows), rows)


def optimize(network):
    optimizer = torch.optim.AdamW(network.parameters(), **ADAM)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def train_plainly(seed=0):
    network = Network(seed)
    optimizer, scheduler = optimize(network)
    for rows in ROWS.chunk(STEPS):
        network(rows).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return weights(network)


def assert_trained(ranks, stage, seed=0, run=run_client):
    expected = run(train_plainly, seed)[0]
    for found_stage, found in ranks:
        assert found_stage == stage
        torch.testing.assert_close(found, expected)


def own_batches():
    return DataLoader(ROWS[dist.get_rank() :: 2], BATCH)


def new_accelerator(plugin):
    from accelerate import Accelerator, PartialState

    PartialState(cpu=DEVICE == "cpu")  # Or, with no GPU, Accelerate sees one process.
    options = {"gradient_accumulation_steps": ACCUMULATION, "step_scheduler_with_optimizer": False}
    return Accelerator(deepspeed_plugin=plugin, **options)


def accelerate_loop(folder, stage, is_dummy, resumes):
    from accelerate import DeepSpeedPlugin
    from accelerate.utils import DummyOptim, DummyScheduler

    network = Network()
    if is_dummy:
        config = auto_config(stage, reduce_bucket_size=100) | {
            "optimizer": {"type": "AdamW", "params": ADAM | {"lr": "auto"}}
        }
        accelerator = new_accelerator(DeepSpeedPlugin(hf_ds_config=config | {"gradient_clipping": 1.0}))
        optimizer = DummyOptim(network.parameters(), ADAM["lr"])
        scheduler = DummyScheduler(
            optimizer, lr_scheduler_callable=lambda o: torch.optim.lr_scheduler.StepLR(o, 1, 0.5)
        )
    else:
        plugin = DeepSpeedPlugin(zero_stage=stage, gradient_clipping=1.0, gradient_accumulation_steps=ACCUMULATION)
        accelerator = new_accelerator(plugin)
        optimizer, scheduler = optimize(network)
    engine, optimizer, loader, scheduler = accelerator.prepare(network, optimizer, DataLoader(ROWS, BATCH), scheduler)
    if resumes:
        accelerator.load_state(folder)
        loader = accelerator.skip_first_batches(loader, 2 * ACCUMULATION)
    for rows in loader:
        with accelerator.accumulate(engine):
            accelerator.backward(engine(rows))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            if engine.global_steps == 2:
                accelerator.save_state(folder)
    result = stage_of(engine), weights(network)
    accelerator.free_memory()
    return result


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("is_dummy", [True, False], ids=["dummy", "real"])
def test_accelerate_trains_and_resumes(tmp_path, stage, is_dummy):
    for resumes in (False, True):
        assert_trained(run_client(accelerate_loop, tmp_path, stage, is_dummy, resumes), stage)


def two_models():
    from accelerate import Accelerator, DeepSpeedPlugin

    options = {"gradient_clipping": 1.0, "gradient_accumulation_steps": ACCUMULATION}
    plugins = {str(stage): DeepSpeedPlugin(zero_stage=stage, **options) for stage in (2, 3)}
    accelerators, jobs = [new_accelerator(plugins)], []
    accelerators.append(Accelerator(gradient_accumulation_steps=ACCUMULATION))
    for seed, (name, accelerator) in enumerate(zip(plugins, accelerators, strict=True)):
        accelerator.state.select_deepspeed_plugin(name)
        network = Network(seed)
        optimizer, scheduler = optimize(network)
        engine, *_ = accelerator.prepare(network, optimizer, DataLoader(ROWS, BATCH))
        jobs.append((accelerator, engine, scheduler))
    for rows in own_batches():
        for accelerator, engine, scheduler in jobs:
            with accelerator.accumulate(engine):
                accelerator.backward(engine(rows.to(engine.device)))
            if accelerator.sync_gradients:
                scheduler.step()
    return [(stage_of(engine), weights(engine.module)) for _, engine, _ in jobs]


def test_accelerate_trains_two_models_at_two_stages():
    first, second = zip(*run_client(two_models), strict=True)
    assert_trained(first, 2, seed=0)
    assert_trained(second, 3, seed=1)


def placement(strategies, stage):
    """Arguments for Lightning's Trainer and for Fabric."""
    if DEVICE == "cuda":
        devices = min(torch.cuda.device_count(), 2)  # Ranks that share a card pass for two nodes.
        os.environ["NODE_RANK"] = str(dist.get_rank() // devices)
        strategy = strategies.DeepSpeedStrategy(stage=stage)
        return {"accelerator": "cuda", "devices": devices, "num_nodes": 2 // devices, "strategy": strategy}

    class Strategy(strategies.DeepSpeedStrategy):
        """Lightning's strategies refuse to start without CUDA. This skips that one refusal."""

        setup_environment = strategies.DDPStrategy.setup_environment

    devices = [torch.device("cpu", rank) for rank in range(2)]
    strategy = Strategy(stage=stage, parallel_devices=devices, process_group_backend="gloo")
    return {"accelerator": "cpu", "devices": 2, "strategy": strategy}


def lightning_fit(folder, stage, checkpoint=None):
    import lightning

    class Task(lightning.LightningModule):
        network = property(lambda self: self._modules.get("net"))

        def configure_model(self):
            self.net = self.network or Network()

        def configure_optimizers(self):
            optimizer, scheduler = optimize(self.net)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def train_dataloader(self):
            return DataLoader(ROWS.chunk(2)[self.current_epoch][self.global_rank :: 2], BATCH)

        def training_step(self, rows):
            return self.net(rows)

    task = Task()
    trainer = lightning.Trainer(
        **placement(lightning.pytorch.strategies, stage),
        max_epochs=2,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=1.0,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(task, ckpt_path=checkpoint)
    return stage_of(trainer.strategy.model), weights(task.net)


def lightning_convert(checkpoint):
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    state = convert_zero_checkpoint_to_fp32_state_dict(checkpoint, checkpoint.with_suffix(f".{dist.get_rank()}"))
    return {name.removeprefix("net."): tensor for name, tensor in state["state_dict"].items()}


@pytest.mark.parametrize("stage", [pytest.param(1, marks=slow), pytest.param(2, marks=slow), 3])
def test_lightning_fits_converts_and_resumes(tmp_path, stage):
    ranks = run_client(lightning_fit, tmp_path / "whole", stage)
    assert_trained(ranks, stage)
    torch.testing.assert_close(run_client(lightning_convert, tmp_path / "whole/epoch=1.ckpt")[0], ranks[0][1])
    assert_trained(run_client(lightning_fit, tmp_path / "again", stage, tmp_path / "whole/epoch=0.ckpt"), stage)


@pytest.mark.gpu
def test_lightning_fits_and_resumes_with_its_own_gpu_strategy(tmp_path):
    for name, checkpoint in ("whole", None), ("again", tmp_path / "whole/epoch=0.ckpt"):
        assert_trained(run_client_on_gpu(lightning_fit, tmp_path / name, 3, checkpoint), 3, run=run_client_on_gpu)


def fabric_loop(folder, stage, resumes):
    import lightning

    fabric = lightning.Fabric(**placement(lightning.fabric.strategies, stage))
    fabric.launch()
    with fabric.init_module():
        network = Network()
    optimizer, scheduler = optimize(network)
    model, optimizer = fabric.setup(network, optimizer)
    state = {"model": model, "adam": optimizer, "schedule": scheduler, "step": 0}
    if resumes:
        fabric.load(folder, state)
    for rows in ROWS.chunk(STEPS)[state["step"] :]:
        for part in rows[fabric.global_rank :: 2].chunk(ACCUMULATION):  # The engine is not told of these.
            fabric.backward(model(fabric.to_device(part)) / ACCUMULATION)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
        if state["step"] == 2:
            fabric.save(folder, state)
    return stage_of(fabric.strategy.model), weights(network)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=slow), 2, 3])
def test_fabric_trains_and_resumes(tmp_path, stage):
    for resumes in (False, True):
        assert_trained(run_client(fabric_loop, tmp_path / "state", stage, resumes), stage)


@pytest.mark.gpu
def test_fabric_trains_and_resumes_with_its_own_gpu_strategy(tmp_path):
    for resumes in (False, True):
        assert_trained(run_client_on_gpu(fabric_loop, tmp_path / "state", 3, resumes), 3, run=run_client_on_gpu)
