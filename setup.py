from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
# The ops live in kernels/ and install as tinytk.kernels. The link tinytk/kernels gives a checkout the same import path.
LANGUAGE = ["tinytk", *(f"tinytk.{name}" for name in find_packages("tinytk", exclude=["kernels", "kernels.*"]))]
OPS = ["tinytk.kernels", *(f"tinytk.kernels.{name}" for name in find_packages("kernels"))]
CPU = ["ziglang>=0.13"]
CUDA = [f"nvidia-cuda-{name}==13.0.*; sys_platform == 'linux'" for name in ("nvrtc", "runtime")]

setup(
    name="tinytk",
    version="0.1.0",
    description="A tile language over tinygrad's UOps, and fast kernels written in it",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=LANGUAGE + OPS,
    package_dir={"tinytk": "tinytk", "tinytk.kernels": "kernels"},
    package_data={"tinytk": ["py.typed"]},
    install_requires=["tinygrad==0.14.*", "numpy>=1.26"],
    extras_require={
        "cpu": CPU,
        "cuda": CUDA,
        "test": [
            *CPU,
            *CUDA,
            "autograd",
            "hypothesis",
            "tokenizers",
            "pytest",
            "pytest-xdist",
            "ruff",
            "mypy",
            "build",
            "setuptools>=70.1",
        ],
        "examples": ["huggingface_hub", "tokenizers", "jinja2"],
        "bench": ["torch>=2.5", "fla-core==0.6.0", "liger-kernel", "matplotlib"],
    },
)
