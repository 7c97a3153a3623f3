"""`dsbackend report`: the state of the installation."""

import platform
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import click

from dsbackend.redirect import compat_folder
from dsbackend.version import DEEPSPEED_VERSION, __version__

_COMPANIONS = ("transformers", "accelerate", "peft", "trl", "lightning", "tensorboard", "wandb")


@click.command()
@click.option("--hide_operator_status", is_flag=True, help="Leave out the kernels, as in `ds_report`.")
def report(hide_operator_status: bool) -> None:
    """Show versions, devices, which kernels will run, and what `import deepspeed` gives here."""
    import dsbackend_kernels

    facts = {
        "dsbackend": f"{__version__} ({Path(__file__).parents[1]})",
        "DeepSpeed API": DEEPSPEED_VERSION,
        **_redirect_facts(),
        "Python": f"{platform.python_version()} ({sys.executable})",
        "Platform": platform.platform(),
        **_torch_facts(),
        **({} if hide_operator_status else dsbackend_kernels.describe()),
        **{name: _installed_version(name) for name in _COMPANIONS},
    }
    width = max(map(len, facts))
    for name, fact in facts.items():
        click.echo(f"{name:<{width}}  {fact}")


def _redirect_facts() -> dict[str, str]:
    spec = find_spec("deepspeed")
    is_on = spec is not None and spec.origin is not None and compat_folder() in Path(spec.origin).resolve().parents
    return {
        "Swap": "on: `import deepspeed` gives dsbackend" if is_on else "off: `dsbackend exec COMMAND` turns it on",
        "Real DeepSpeed": _installed_version("deepspeed"),
    }


def _installed_version(name: str) -> str:
    path = [entry for entry in sys.path if Path(entry).resolve() != compat_folder()]
    return next((found.version for found in metadata.distributions(name=name, path=path)), "not installed")


def _torch_facts() -> dict[str, str]:
    import torch
    import torch.distributed as dist

    from dsbackend.device.current import accelerator_properties

    gpus = list(accelerator_properties())
    backends = [name for name in ("nccl", "gloo", "mpi") if dist.is_available() and dist.is_backend_available(name)]
    return {
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda})" if torch.version.cuda else torch.__version__,
        "Communication": ", ".join(backends) or "none: this torch was built without torch.distributed",
        "GPUs": ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus) or "none",
    }
