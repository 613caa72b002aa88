"""Describe the CPU that code is generated for."""

from __future__ import annotations

from typing import NamedTuple

import llvmlite
from llvmlite import binding


class Target(NamedTuple):
    """A CPU and its features. The `repr` is part of the cache key of each object file."""

    triple: str
    cpu: str
    features: str
    # The releases of llvmlite and LLVM shape the code as much as the CPU does.
    versions: str = f"{llvmlite.__version__} {binding.llvm_version_info}"

    def has(self, feature: str) -> bool:
        is_implied = feature == "sse2" and self.triple.startswith("x86_64")
        return is_implied or f",+{feature}," in f",{self.features},"

    def masks(self, itemsize: int) -> bool:
        """Return whether to move part of a vector of such elements with a mask.

        Without an instruction for it, LLVM branches for each lane, which is slow to compile.
        """
        return itemsize >= 4 or self.has("avx512bw")

    @property
    def converts_float16(self) -> bool:
        """Whether the CPU has instructions that convert between float16 and float32."""
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    @property
    def multiplies_bytes(self) -> bool:
        """Whether the CPU has VNNI, which adds four products of bytes to each lane of a vector."""
        return self.has("avx512vnni" if self.has("avx512f") else "avxvnni")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def panel_bytes(self) -> int:
        """The width of a panel: the columns of a product or a pooling that go together."""
        # A tile of six rows must fit in the vector registers: 16 of them, or on ARM 32.
        return self.vector_bytes * (2 if self.triple.startswith("x86") else 4)

    @property
    def vectors_per_strip(self) -> int:
        """How many vectors of columns a product does at a time: one panel, or with AVX-512 two."""
        return self.accumulators // 6

    @property
    def accumulators(self) -> int:
        """How many vector registers a product can spare for its sums."""
        return 24 if self.has("avx512f") or not self.triple.startswith("x86") else 12


def host_target() -> Target:
    """Initialise LLVM for this machine, and return its CPU."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)
