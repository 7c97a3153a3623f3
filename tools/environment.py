"""A virtual environment for this checkout, and what the checkout asks to have in it."""

import ast
import os
import re
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "requirements-dev.txt"
OTHER_ENVIRONMENTS = ROOT / ".venvs"

TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def say(message: str) -> None:
    print(f"[setup] {message}", flush=True)


def dependencies() -> list[str]:
    """Those in pyproject.toml, read without tomllib, which Python 3.10 lacks."""
    (listed,) = re.findall(r"^dependencies = (\[.*?^\])", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    return ast.literal_eval(listed)


def development_requirements() -> list[str]:
    return [line for text in REQUIREMENTS.read_text().splitlines() if (line := text.partition("#")[0].strip())]


def oldest_torch() -> str:
    """The oldest release allowed in pyproject.toml, such as "2.6"."""
    return next(line.removeprefix("torch>=") for line in dependencies() if line.startswith("torch>="))


def is_supported(torch_version: str) -> bool:
    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    return release(torch_version) >= release(oldest_torch())


def has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def built_kernels() -> list[Path]:
    return list(ROOT.glob("kernels/**/*.so"))


def kernels_are_stale() -> bool:
    built = [path.stat().st_mtime for path in built_kernels()]
    sources = [path.stat().st_mtime for suffix in ("h", "cpp") for path in ROOT.glob(f"kernels/**/*.{suffix}")]
    return bool(built) and max(sources) > max(built)


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"

    def create(self, *, with_pip: bool = True) -> None:
        say(f"Creating {self.folder}")
        try:
            venv.create(self.folder, with_pip=with_pip, symlinks=True, clear=True)
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)  # Or the next run would take it for a whole one.
            raise

    def variables(self) -> dict[str, str]:
        """For a process in it. With the import redirect on PYTHONPATH, pip would take DeepSpeed for installed."""
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return {**inherited, "PATH": f"{self.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}

    def ask(self, code: str) -> str:
        """What the code prints; nothing if it fails. `-I` keeps the working directory off the path."""
        return subprocess.run([self.python, "-I", "-c", code], capture_output=True, text=True).stdout.strip()

    def version_of(self, name: str) -> str:
        return self.ask(f"from importlib.metadata import version; print(version({name!r}))")

    def borrow(self, name: str, folders: Iterable[Path]) -> None:
        """Add folders of packages. Unlike --system-site-packages, this also reaches another virtual environment's."""
        packages = Path(self.ask("import sysconfig; print(sysconfig.get_path('purelib'))"))
        lines = (f"import site; site.addsitedir({str(folder)!r})\n" for folder in folders)
        (packages / f"{name}.pth").write_text("".join(lines))

    def use_checkout(self) -> None:
        """What an editable install gives, without building the kernels once more."""
        self.borrow("checkout", [ROOT, ROOT / "kernels"])

    def build_kernels(self, timeout: float | None = None) -> None:
        command = [str(self.python), "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(command, cwd=ROOT, env=self.variables(), check=True, timeout=timeout)

    def pip_install(self, *arguments: str, may_fail: bool = False, pip: Path | None = None) -> bool:
        """`pip` is a wheel of pip, for an environment that has none."""
        program = [str(self.python), *([str(pip / "pip")] if pip else ["-m", "pip"])]
        command = [*program, "install", "--quiet", "--disable-pip-version-check", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=self.variables(), capture_output=True, text=True)
        if done.returncode and not may_fail:
            sys.exit(f"{done.stdout}{done.stderr}\n[setup] This failed: pip install {' '.join(arguments)}")
        return done.returncode == 0

    def install_torch(self, version: str) -> None:
        if sys.platform == "linux" and not has_gpu():
            say(f"Installing the CPU build of torch {version}")
            cpu_build = ("--no-deps", f"torch=={version}+cpu")
            if self.pip_install(*cpu_build, may_fail=True):  # From wherever pip is set to look.
                return
            if self.pip_install(*cpu_build, "--index-url", TORCH_CPU_INDEX, "--retries", "1", may_fail=True):
                return
            say("pip cannot reach a CPU build")
        say(f"Installing torch {version}, which may be several GB")
        self.pip_install(f"torch=={version}")

    def install_packages(self, profile: str, wanted: list[str], torch_version: str) -> None:
        """Install `wanted` beside the torch that is there, or else `torch_version`. Quick if nothing has changed."""
        record, state = self.folder / f"installed-for-{profile}.txt", "\n".join([*wanted, REQUIREMENTS.read_text()])
        if record.exists() and record.read_text() == state:
            return
        if not is_supported(self.version_of("torch")):
            self.install_torch(torch_version)
        keep = (f"torch=={self.version_of('torch')}", "--constraint", str(REQUIREMENTS))
        deepspeed = [line for line in wanted if line.startswith("deepspeed")]
        say("Installing the packages that are missing; the first time this takes a few minutes")
        self.pip_install(*keep, *(line for line in wanted if line not in deepspeed))
        if deepspeed:
            self.pip_install(*keep, "--no-build-isolation", *deepspeed)
        record.write_text(state)
