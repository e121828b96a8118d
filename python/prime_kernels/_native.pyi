# Type stubs for the Rust extension. The functions behind the ops are left out: `native_op` in
# _runtime/library.py looks each one up by name, and the fake that it decorates gives the signature.

from torch import Tensor

VERSION: str
K_MULTIPLE: int
N_MULTIPLE: int
MAX_EXPERTS: int
MAX_WIDTH: int
MAX_EXPERT_VALUES: int

class KernelSpec:
    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def ops(self) -> tuple[str, ...]: ...
    @property
    def archs(self) -> tuple[str, ...]: ...
    def supports(self, capability: tuple[int, int]) -> bool: ...

def specs() -> list[KernelSpec]: ...
def built_archs(kernel: str) -> list[str] | None: ...
def backend(kernel: str, ordinal: int | None) -> str: ...
def driver_cuda_version() -> str | None: ...
def find_changes(
    tensors: list[tuple[Tensor, int, int]], fingerprints: list[Tensor], expected: Tensor | None
) -> tuple[Tensor, Tensor]: ...
def refill(
    changed: Tensor,
    original: list[Tensor],
    rows: list[Tensor],
    writes_rows: bool,
    columns: list[Tensor],
    columns_from_rows: bool,
    recipe: str,
    lossless: bool,
) -> None: ...
def recast_fp8_copies(
    changed: Tensor,
    copies: list[tuple[Tensor, Tensor, Tensor, Tensor]],
    least_range: float,
    scale_per_range: float,
) -> None: ...
def cap_multiprocessors(count: int | None) -> None: ...
