"""torch's `DeviceMesh` serves as an mpu, and a job's mesh can be exported as one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import dsbackend
from dsbackend import parallel
from dsbackend.errors import ConfigError
from tests.support.jobs import Job
from tests.support.ranks import run_on_ranks

JOB = Job(clipping=1.0)


def batch(replica):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(replica))


def train(names, stage):
    device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    parallel.use_mpu(device_mesh)
    torch.manual_seed(0)
    with dsbackend.zero.Init(mpu=device_mesh, enabled=stage == 3, dtype=torch.float32):
        model = nn.Sequential(parallel.ColumnParallelLinear(4, 6), nn.Tanh(), parallel.RowParallelLinear(6, 4))
    engine = dsbackend.initialize(
        model=model, optimizer=JOB.optimizer(model), config=JOB.config(stage), mpu=device_mesh
    )[0]
    parallel.use_mpu(None)
    assert engine.mpu.get_tensor_model_parallel_group() is device_mesh.get_group("tp")
    assert engine.mesh.to_device_mesh().mesh.tolist() == device_mesh.mesh.tolist()
    start = {name: value.clone() for name, value in engine.full_parameters()}
    for _ in range(2):
        engine.backward(engine(batch(device_mesh.get_local_rank("dp"))).square().mean())
        engine.step()
    return start, dict(engine.full_parameters())


@pytest.mark.parametrize(("names", "stage"), [(("dp", "tp"), 1), (("tp", "dp"), 3)])
def test_a_job_on_a_device_mesh_trains_as_one_process(names, stage):
    start, end = run_on_ranks(train, names, stage, world=4)[0]
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    model.load_state_dict(start)
    optimizer = JOB.optimizer(model)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.cat([batch(0), batch(1)])).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), JOB.clipping)
        optimizer.step()
    torch.testing.assert_close(end, dict(model.state_dict()))


def gather_through_dtensor():
    from torch.distributed.tensor import DTensor, Shard

    device_mesh = parallel.initialize_model_parallel(tensor_parallel_size=2).mesh.to_device_mesh()
    parallel.use_mpu(None)
    own = torch.tensor([dist.get_rank()])
    names = device_mesh.mesh_dim_names
    return {name: DTensor.from_local(own, device_mesh[name], [Shard(0)]).full_tensor().tolist() for name in names}


def test_dtensor_runs_on_the_exported_mesh():
    assert run_on_ranks(gather_through_dtensor, world=4)[3] == {"dp_shard": [1, 3], "ulysses": [3], "tp": [2, 3]}


def refuse_unfit_meshes():
    for device_mesh, message in [
        (init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard")), "'dp_replicate' of size 2"),
        (init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "dp_shard")), "'dp_shard' of size 2"),
        (init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"], "2 of the job's 4 ranks"),
        (init_device_mesh("cpu", (4,)), "Give it mesh_dim_names"),
    ]:
        with pytest.raises(ConfigError, match=message):
            parallel.use_mpu(device_mesh)


def test_a_mesh_that_does_not_describe_the_job_is_refused():
    run_on_ranks(refuse_unfit_meshes, world=4)
