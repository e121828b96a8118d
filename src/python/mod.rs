//! The extension module `prime_kernels._native`. Each op checks its arguments, allocates its outputs, and
//! then runs its jobs. The Python package registers the ops with torch, and documents the public ones.

mod dense;
mod dlpack;
mod fp8;
mod fp8_block;
mod gemm;
mod halves;
mod layer;
mod mxfp4;
mod mxfp8;
mod nvfp4;
mod operand;
mod optim;
mod refresh;
mod registry;
mod routing;
mod tensor;

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::error::Error;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::DType { .. } => PyTypeError::new_err(message),
            Error::Argument { .. } => PyValueError::new_err(message),
            Error::Host(error) => match error.downcast_ref::<PyErr>() {
                Some(error) => Python::attach(|py| error.clone_ref(py)),
                None => PyRuntimeError::new_err(message),
            },
            Error::Unavailable(_) | Error::System { .. } => PyRuntimeError::new_err(message),
        }
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::dense::{_linear, rmsnorm_quantize};
    #[pymodule_export]
    use super::fp8::{cast_fp8, fp8_accumulate, fp8_matmul};
    #[pymodule_export]
    use super::fp8_block::{
        _dequantize_fp8_block_weights, _quantize_fp8_block_activations, _quantize_fp8_block_weights,
        _transpose_fp8_block_weights,
    };
    #[pymodule_export]
    use super::gemm::{_multiply, _weight_gradient, grouped_bf16_gemm, grouped_bf16_weight_gradient};
    #[pymodule_export]
    use super::layer::{_gather_activate, _gather_differentiate, _infer};
    #[pymodule_export]
    use super::mxfp4::{_dequantize_mxfp4_weights, _quantize_mxfp4_weights};
    #[pymodule_export]
    use super::mxfp8::{
        _quantize_gathered_columns, _requantize_weights, _transpose_rows, dequantize_mxfp8_rows,
        dequantize_mxfp8_weights, grouped_mxfp8_gemm, grouped_mxfp8_weight_gradient,
        quantize_mxfp8_activations, quantize_mxfp8_rows, quantize_mxfp8_weights,
    };
    #[pymodule_export]
    use super::nvfp4::{
        _quantize_shuffled, _shuffle, dequantize_nvfp4_activations, dequantize_nvfp4_weights,
        grouped_nvfp4_gemm, grouped_nvfp4_input_gradient, grouped_nvfp4_weight_only_gemm,
        quantize_nvfp4_activations, quantize_nvfp4_weights,
    };
    #[pymodule_export]
    use super::optim::{_check_adamw_step, adamw_step};
    #[pymodule_export]
    use super::refresh::{find_changes, recast_fp8_copies, refill};
    #[pymodule_export]
    use super::registry::{
        KernelSpec, backend, built_archs, cap_multiprocessors, driver_cuda_version, specs,
    };
    #[pymodule_export]
    use super::routing::{_combine, _sort_slots, _sum_dots, _unsort_slots, moe_align};
    #[pymodule_export]
    const MAX_EXPERTS: usize = crate::problem::MAX_GROUPS;
    #[pymodule_export]
    const MAX_WIDTH: usize = crate::problem::MAX_WIDTH;
    #[pymodule_export]
    const MAX_EXPERT_VALUES: usize = crate::problem::MAX_EXPERT_VALUES;
    #[pymodule_export]
    const K_MULTIPLE: usize = crate::problem::PACKED_WIDTH_MULTIPLE;
    #[pymodule_export]
    const N_MULTIPLE: usize = crate::problem::BF16_WIDTH_MULTIPLE;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Builds the table of approximate reciprocals at import. It is the only table that a CPU thread would
    /// otherwise build lazily, and a fork during that would leave the child waiting for it forever.
    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        std::hint::black_box(crate::format::reciprocal::approximate(1.));
        Ok(())
    }
}
