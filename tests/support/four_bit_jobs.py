"""LoRA on a frozen 4-bit base, and the checks that hold for every library that makes one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend.errors import UsageError
from tests.support import ranks
from tests.support.strict import strict_transport

WIDTH = 256
STEPS = 3


def torchao_layer(weight):
    from torchao.quantization import to_nf4

    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight = nn.Parameter(to_nf4(weight), requires_grad=False)
    return layer


def bitsandbytes_layer(weight, storage, nested, is_packed=True):
    from bitsandbytes.nn import Linear4bit

    layer = Linear4bit(WIDTH, WIDTH, False, compress_statistics=nested, quant_type="nf4", quant_storage=storage)
    layer.weight.data = weight
    return layer.to("cpu") if is_packed else layer


class Adapted(nn.Module):
    def __init__(self, make_layer):
        super().__init__()
        self.base = make_layer(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return (self.base(x) + self.b(self.a(x))).tanh()


def build(make_layer, seed=0):
    """The last layer has no adapter, so its unit has only 4-bit weights."""
    torch.manual_seed(seed)
    return nn.Sequential(Adapted(make_layer), Adapted(make_layer), make_layer(torch.randn(WIDTH, WIDTH) / WIDTH**0.5))


def loss_of(model, step, slot):
    x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + slot)).to(ranks.DEVICE)
    return (model(x) - x).square().sum() / 4


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.01, momentum=0.9)


def start(model, stage=3, **zero):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, **zero}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "log_level": "error",
        "zero_optimization": zero,
    }
    return dsbackend.initialize(model=model, optimizer=sgd(model), config=config)[0]


def train(engine, steps):
    losses = []
    for step in steps:
        loss = loss_of(engine, step, dist.get_rank())
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def train_alone(make_layer):
    """One process with all ranks' batches. Returns the losses of this rank's."""
    model = build(make_layer).to(ranks.DEVICE)
    optimizer, found = sgd(model), []
    for step in range(STEPS):
        losses = [loss_of(model, step, slot) for slot in range(dist.get_world_size())]
        (sum(losses) / len(losses)).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(losses[dist.get_rank()].item())
    return found


def tensors_within(holder):
    """Every tensor that makes up a 4-bit weight, found without dsbackend's own list of them."""
    found = [holder] if isinstance(holder, nn.Parameter) and "quant_state" in vars(holder) else []
    for name, value in vars(holder).items():
        if isinstance(value, torch.Tensor) and name != "ds_tensor":
            found.append(value)
        elif type(value).__name__ == "QuantState":
            found += tensors_within(value)
    return found


def base_tensors(model):
    return [tensor for param in model.parameters() if not param.requires_grad for tensor in tensors_within(param)]


def base_bytes(model):
    with dsbackend.zero.GatheredParameters(list(model.parameters())):
        return [tensor.data.cpu().reshape(-1).view(torch.uint8).clone() for tensor in base_tensors(model)]


def assert_same_base(model, other):
    torch.testing.assert_close(base_bytes(model), base_bytes(other), rtol=0, atol=0)


def check_training(make_layer, stage=3, **zero):
    """Only the first rank's base counts, as with any weight."""
    whole = build(make_layer).to(ranks.DEVICE)
    with strict_transport(ranks.DEVICE == "cpu"):
        engine = start(build(make_layer, seed=dist.get_rank()), stage, **zero)
        losses = train(engine, range(STEPS))
    assert losses == pytest.approx(train_alone(make_layer), rel=1e-5)  # Only the order of the sums differs.
    assert_same_base(engine.module, whole)
    if stage < 3:
        return
    buckets = [bucket for bucket in engine.runtime.buckets if not bucket.params[0].requires_grad]
    held = sum(bucket.weights.nbytes + bucket.flat.untyped_storage().nbytes() for bucket in buckets)
    held += sum(tensor.numel() * tensor.itemsize for tensor in base_tensors(engine.module))
    assert held <= 1.05 / dist.get_world_size() * sum(tensor.nbytes for tensor in base_tensors(whole))
    is_offloaded = zero.get("offload_param", {}).get("device") == "nvme" or (
        "offload_param" in zero and ranks.DEVICE != "cpu"
    )
    assert [bucket.weights.on_device for bucket in buckets] == [not is_offloaded] * len(buckets)


def check_forward_keeps_nothing_gathered(make_layer):
    engine = start(build(make_layer))
    buffers = [bucket.flat for bucket in engine.runtime.buckets]
    loss = loss_of(engine, 0, 0)
    last = engine.runtime.calls[-1].unit  # Backward begins with it.
    assert not any(flat.untyped_storage().nbytes() for flat in buffers if all(flat is not b.flat for b in last.buckets))
    engine.backward(loss)


def check_moving_states_in_bf16(make_layer):
    """The config's dtype casts no part, and offloading on request takes them all off the device."""
    whole = build(make_layer).to(ranks.DEVICE)
    model = build(make_layer)
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config)[0]
    engine.offload_states()
    assert not any(bucket.weights.on_device for bucket in engine.runtime.buckets)
    engine.reload_states()
    assert_same_base(model, whole)


def check_resuming(make_layer, folder, stage):
    first = start(build(make_layer))
    train(first, [0])
    first.save_checkpoint(folder)
    second = start(build(make_layer, seed=1), stage)
    second.load_checkpoint(folder)
    assert_same_base(second.module, first.module)
    second.save_checkpoint(folder / "again")
    third = start(build(make_layer, seed=2))
    third.load_checkpoint(folder / "again")
    assert train(first, [1, 2]) == train(second, [1, 2]) == train(third, [1, 2])


def check_user_code(make_layer, folder):
    whole = build(make_layer).to(ranks.DEVICE)
    want = loss_of(whole, 0, 0).item()
    engine = start(build(make_layer))
    model = engine.module
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in whole.named_parameters()]
    assert model.state_dict().keys() == whole.state_dict().keys()
    with pytest.raises(UsageError, match="GatheredParameters"):
        model[2].weight.float().sum()
    with pytest.raises(UsageError, match="GatheredParameters"):
        torch.save(model[2].state_dict(), folder / f"empty{dist.get_rank()}.pt")

    engine.save_16bit_model(folder)
    dist.barrier()
    saved = torch.load(folder / "pytorch_model.bin", weights_only=True)
    for name, values in whole.state_dict().items():
        for got, expected in zip(
            tensors_within(saved[name]) or [saved[name]], tensors_within(values) or [values], strict=True
        ):
            assert torch.equal(got.reshape(-1).view(torch.uint8), expected.cpu().reshape(-1).view(torch.uint8)), name

    model.to(engine.device).eval()
    with torch.no_grad():
        assert loss_of(engine, 0, 0).item() == want
        with dsbackend.zero.GatheredParameters(model.parameters()):
            gathered_copy = copy.deepcopy(model)
        assert loss_of(gathered_copy.train(), 0, 0).item() == want
        assert loss_of(start(copy.deepcopy(model)), 0, 0).item() == want
        assert loss_of(start(model), 0, 0).item() == want
        assert loss_of(start(model, stage=2), 0, 0).item() == want
