from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
# The ops live in kernels/ and install as tinytk.kernels. The link tinytk/kernels gives a checkout the same import path.
LANGUAGE = ["tinytk", *(f"tinytk.{name}" for name in find_packages("tinytk", exclude=["kernels", "kernels.*"]))]
OPS = ["tinytk.kernels", *(f"tinytk.kernels.{name}" for name in find_packages("kernels"))]

# Each range runs from a tested version to the next release that may break it.
CPU = ["ziglang>=0.13,<0.18"]
CUDA = [f"nvidia-cuda-{name}==13.0.*; sys_platform == 'linux'" for name in ("nvrtc", "runtime")]
LLM = ["jinja2>=3.1.6,<4"]  # for a model's own chat template
EXAMPLES = ["huggingface_hub>=2.8,<3", *LLM, "tokenizers>=1.0.1,<2"]
TOOLS = [
    "autograd>=1.9.1,<2",
    "build>=1.6.1,<2",
    "gguf>=0.19,<0.20",
    "hypothesis>=6.178,<7",
    "import-linter>=2.18,<3",
    "mypy>=2.5,<2.6",  # a minor release may find new errors
    "openai>=3.76,<4",
    "pytest>=9.2,<10",
    "pytest-xdist>=3.9,<4",
    "ruff>=0.17.8,<0.18",
    "setuptools>=84.2.1,<85",
]
BENCH = ["fla-core==0.6.2", "liger-kernel>=0.8,<0.9", "matplotlib>=3.11,<4", "torch>=2.11,<2.12"]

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
    install_requires=["tinygrad==0.14.*", "numpy>=1.26,<3", "chardet>=7.8,<8"],
    extras_require={
        "cpu": CPU,
        "cuda": CUDA,
        "test": [*CPU, *CUDA, *EXAMPLES, *TOOLS],
        "llm": LLM,
        "examples": EXAMPLES,
        "bench": BENCH,
    },
)
