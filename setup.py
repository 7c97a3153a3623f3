"""What pyproject.toml cannot say: three source roots, and one optional C++ extension per instruction set."""

import os
import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup

KERNELS = Path("kernels/dsbackend_kernels")

# One extension each, so that code built for one instruction set can never be linked into another's.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512_bf16"] = [*INSTRUCTION_SETS["avx512"], "-mavx512bf16"]
elif platform.machine() in ("aarch64", "arm64"):
    INSTRUCTION_SETS["neon"] = []

# No -ffast-math: overflow checks need inf and NaN to propagate.
COMPILE_FLAGS = ["-std=c++17", "-O2", "-g0", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]

# One wheel serves every Python from 3.10. Free-threaded builds have no stable ABI, and get the references.
STABLE_ABI = False if sysconfig.get_config_var("Py_GIL_DISABLED") else "cp310"


def extension(name: str, flags: list[str]) -> Extension:
    return Extension(
        f"dsbackend_kernels.native._{name}",
        sources=[str(KERNELS / "native" / f"{name}.cpp")],
        depends=sorted(str(path) for pattern in ("*.h", "*.cpp") for path in KERNELS.rglob(pattern)),
        include_dirs=[str(KERNELS)],
        extra_compile_args=COMPILE_FLAGS + flags,
        extra_link_args=["-pthread"],
        libraries=["dl"] if platform.system() == "Linux" else [],
        language="c++",
        py_limited_api=True,
        optional=True,  # Without a compiler the kernels run on their torch references.
    )


setup(
    packages=[
        *find_packages(include=["dsbackend", "dsbackend.*"]),
        *find_packages("kernels"),
        # As data, so that installing never adds a top-level `deepspeed`: the real one may be there.
        "dsbackend._compat",
    ],
    package_dir={"dsbackend": "dsbackend", "dsbackend_kernels": str(KERNELS), "dsbackend._compat": "compat"},
    include_package_data=False,
    package_data={"dsbackend": ["py.typed"], "dsbackend_kernels": ["py.typed"], "dsbackend._compat": ["**/*"]},
    exclude_package_data={"dsbackend._compat": ["*.pyc"]},
    ext_modules=[extension(name, flags) for name, flags in INSTRUCTION_SETS.items()],
    options={"bdist_wheel": {"py_limited_api": STABLE_ABI}, "build_ext": {"parallel": os.cpu_count()}},
)
