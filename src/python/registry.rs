//! Tells `_runtime/registry.py` which kernels this build has, and which back end runs them on a device.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::backend::{Backend, driver_version};
use crate::manifest::{Arch, Kernel, Manifest, Version};
use crate::problem::Device;
use crate::registry::Registry;

/// A kernel's entry in kernels.toml.
#[pyclass(frozen, module = "prime_kernels")]
pub struct KernelSpec {
    #[pyo3(get)]
    name: &'static str,
    kernel: &'static Kernel,
    manifest: &'static Manifest,
}

#[pymethods]
impl KernelSpec {
    #[getter]
    fn description(&self) -> &str {
        &self.kernel.description
    }

    #[getter]
    fn ops<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.kernel.ops)
    }

    #[getter]
    fn archs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.manifest.archs.iter().map(|target| target.name.to_string()))
    }

    /// Whether the kernel can be built for a GPU of compute capability `(major, minor)`.
    fn supports(&self, capability: [u32; 2]) -> bool {
        self.manifest.target_for(Version(capability[0], capability[1])).is_some()
    }

    fn __repr__(&self) -> String {
        format!("KernelSpec('{}')", self.name)
    }
}

#[pyfunction]
pub fn specs() -> PyResult<Vec<KernelSpec>> {
    let manifest = &Registry::get()?.manifest;
    Ok(manifest.kernels.iter().map(|(name, kernel)| KernelSpec { name, kernel, manifest }).collect())
}

/// Returns the architectures that `kernel` was compiled for, or `None` if this build leaves the kernel out.
#[pyfunction]
pub fn built_archs(kernel: &str) -> PyResult<Option<Vec<String>>> {
    Ok(Registry::get()?
        .build
        .kernels
        .get(kernel)
        .map(|built| built.archs.iter().map(Arch::to_string).collect()))
}

/// Returns the name of the back end that runs `kernel` on GPU `ordinal`, or on the CPU if `ordinal` is
/// `None`. If no back end can, raises an error that gives the reason.
#[pyfunction]
pub fn backend(kernel: &str, ordinal: Option<usize>) -> PyResult<&'static str> {
    Ok(Backend::select(kernel, ordinal.map_or(Device::Cpu, Device::Cuda))?.name())
}

#[pyfunction]
pub fn driver_cuda_version() -> Option<String> {
    driver_version().ok().map(String::from)
}

/// Limits the SMs that the persistent wide GEMMs occupy. `None` removes the limit.
#[pyfunction]
pub fn cap_multiprocessors(count: Option<usize>) {
    crate::backend::cap_multiprocessors(count);
}
