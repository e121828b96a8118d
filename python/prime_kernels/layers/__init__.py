"""The layers: `moe`, `grouped_experts`, `linear` and the grouped GEMM. Each is built from `Projection`."""
