//! Reads, copies and allocates torch tensors. Everything goes through torch's Python interface or DLPack, so
//! that nothing links libtorch.

use std::ffi::CString;
use std::mem::swap;
use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use super::dlpack::{Exporter, Placement};
use crate::backend::{Backend, Queue};
use crate::error::{Error, Result};
use crate::format::DType;
use crate::lower::{Host, Lowering};
use crate::problem::{ALIGNMENT, Address, Device, Typed, View};
use crate::registry::Registry;

pub type Object<'py> = Bound<'py, PyAny>;

/// The objects of torch that the ops use, looked up once. Those that torch keeps private come from
/// `_runtime/torch_private.py`.
struct Torch {
    dtypes: Vec<(DType, Py<PyAny>)>,
    exporter: Exporter,
    thread_count: Py<PyAny>,
    empty_on_cpu: Py<PyAny>,
    empty_on_current_gpu: Py<PyAny>,
    exchange_gpu: Py<PyAny>,
    restore_gpu: Py<PyAny>,
    current_stream: Py<PyAny>,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let dtypes = DType::KNOWN.map(|dtype| Ok((dtype.clone(), torch.getattr(dtype.name())?.unbind())));
            let private = py.import("prime_kernels._runtime.torch_private")?;
            let private = |name| private.getattr(name).map(Bound::unbind);
            Ok(Self {
                dtypes: dtypes.into_iter().collect::<PyResult<_>>()?,
                exporter: Exporter::new(&torch.getattr("Tensor")?)?,
                thread_count: torch.getattr("get_num_threads")?.unbind(),
                empty_on_cpu: private("empty_on_cpu")?,
                empty_on_current_gpu: private("empty_on_current_gpu")?,
                exchange_gpu: private("exchange_gpu")?,
                restore_gpu: private("restore_gpu")?,
                current_stream: private("current_stream")?,
            })
        })
    }

    fn dtype(&self, dtype: &DType) -> Option<&Py<PyAny>> {
        self.dtypes.iter().find(|(known, _)| known == dtype).map(|(_, object)| object)
    }
}

/// A tensor argument.
pub struct Input<'py> {
    object: Object<'py>,
    address: Address,
    is_dense: bool,
    /// Whether the tensor would be dense if its last two axes were swapped.
    pub is_transposed: bool,
    pub view: View,
    /// Whether `view` leaves out the tensor's last axis, which has size one. Dropping the axis here saves the
    /// microsecond that torch takes to make a view.
    lacks_byte_axis: bool,
}

impl<'py> Input<'py> {
    pub fn new(name: &'static str, object: Object<'py>) -> PyResult<Self> {
        let py = object.py();
        let dtype = dtype_of(&object.getattr(intern!(py, "dtype"))?)?;
        let Placement { device, address, shape, is_dense, is_transposed } =
            Torch::get(py)?.exporter.placement(name, &object)?;
        let view = View { name, dtype, device, shape, is_swapped: false };
        Ok(Self { object, address, is_dense, is_transposed, view, lacks_byte_axis: false })
    }

    /// Reads a tensor that may be a buffer of `QuantizedExperts`. That module stores FP8 values as uint8 with
    /// an extra last axis of size one, which is dropped here.
    pub fn of_buffer(name: &'static str, object: Object<'py>) -> PyResult<Self> {
        let mut input = Self::new(name, object)?;
        if input.view.dtype == DType::U8 && input.view.shape.pop_if(|size| *size == 1).is_some() {
            (input.lacks_byte_axis, input.is_transposed) = (true, false);
        }
        Ok(input)
    }

    /// Returns this input with its last two axes swapped, if it has two. Only the description changes, and no
    /// torch view is made.
    pub fn swapped(mut self) -> Self {
        if let [.., rows, columns] = &mut self.view.shape[..] {
            swap(rows, columns);
            swap(&mut self.is_dense, &mut self.is_transposed);
            self.view.is_swapped = !self.view.is_swapped;
        }
        self
    }

    /// Returns a detached torch tensor with the shape that `view` describes, or its transpose if
    /// `transposed`.
    fn detached(&self, transposed: bool) -> PyResult<Object<'py>> {
        let tensor = self.object.call_method0("detach")?;
        let tensor = if self.lacks_byte_axis { tensor.call_method1("squeeze", (-1,))? } else { tensor };
        if transposed == self.view.is_swapped { Ok(tensor) } else { tensor.getattr("mT") }
    }

    /// Returns the addresses that the tensor is certain to occupy: all of its bytes if it is dense, and
    /// otherwise only those of its first value.
    pub fn certain_bytes(&self, value_bytes: usize) -> Range<usize> {
        let count = self.view.count();
        self.address.0..self.address.0 + value_bytes * if self.is_dense { count } else { count.min(1) }
    }

    pub fn strides(&self) -> PyResult<Vec<usize>> {
        self.object.call_method0(intern!(self.object.py(), "stride"))?.extract()
    }

    /// Describes the memory under a tensor that has any strides. Returns its first address, the bytes from
    /// there to the end of its last value, and the bytes from one row in memory to the next.
    pub fn memory(&self) -> PyResult<(Address, [usize; 2])> {
        let value_bytes: usize = self.object.getattr(intern!(self.object.py(), "itemsize"))?.extract()?;
        let mut axes: Vec<_> =
            self.strides()?.into_iter().zip(&self.view.shape).filter(|axis| *axis.1 > 1).collect();
        axes.sort();
        let reach: usize = axes.iter().map(|&(stride, size)| stride * (size - 1)).sum();
        let extent = if self.view.count() == 0 { 0 } else { reach + 1 };
        Ok((
            self.address,
            [extent, axes.get(1).map_or(extent, |axis| axis.0)].map(|values| values * value_bytes),
        ))
    }

    pub fn copy_to(&self, target: &Object<'py>, transposed: bool) -> PyResult<()> {
        target.call_method1("copy_", (self.detached(transposed)?,)).map(drop)
    }

    pub fn optional(name: &'static str, object: Option<Object<'py>>) -> PyResult<Option<Self>> {
        object.map(|object| Self::new(name, object)).transpose()
    }

    pub fn all(name: &'static str, objects: Vec<Object<'py>>) -> PyResult<Vec<Self>> {
        objects.into_iter().map(|object| Self::new(name, object)).collect()
    }
}

pub fn dtype_of(dtype: &Object) -> PyResult<DType> {
    Ok(match Torch::get(dtype.py())?.dtypes.iter().find(|(_, known)| dtype.is(known)) {
        Some((known, _)) => known.clone(),
        None => DType::Other(dtype.to_string().replace("torch.", "")),
    })
}

/// Allocates tensors through torch, on the CPU or on the current GPU.
#[derive(Clone)]
pub struct Allocator<'py> {
    py: Python<'py>,
    torch: &'static Torch,
    device: Device,
}

impl<'py> Allocator<'py> {
    pub fn empty(&self, shape: &[usize], dtype: &DType) -> PyResult<(Object<'py>, Address)> {
        let Self { py, torch, device } = *self;
        let strides =
            (1..shape.len() + 1).map(|axis| shape[axis..].iter().map(|&size| size.max(1)).product::<usize>());
        let empty = if device == Device::Cpu { &torch.empty_on_cpu } else { &torch.empty_on_current_gpu };
        let tensor = empty.bind(py).call1((
            PyTuple::new(py, shape)?,
            PyTuple::new(py, strides)?,
            torch.dtype(dtype),
        ))?;
        let address = Address(tensor.call_method0(intern!(py, "data_ptr"))?.extract()?);
        Ok((tensor, address))
    }
}

impl<'py> Host for Allocator<'py> {
    // A tensor can be dropped while its jobs are still queued, because torch's allocator reuses memory in
    // stream order.
    type Memory = Object<'py>;

    fn allocate(&self, bytes: usize) -> Result<(Object<'py>, Address)> {
        self.empty(&[bytes], &DType::U8).map_err(host_error)
    }

    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.py.detach(work)
    }
}

pub fn host_error(error: PyErr) -> Error {
    Error::Host(Arc::new(error))
}

/// The state of one op while it runs. A `Call` makes the op's GPU current until it is dropped. Every address
/// that it hands out belongs to a dense, aligned tensor, which the `Call` keeps alive.
pub struct Call<'py> {
    pub py: Python<'py>,
    torch: &'static Torch,
    /// The GPU to make current again when the call ends, or `None` if the call did not switch GPUs.
    previous_gpu: Option<usize>,
    pub lower: Lowering<Allocator<'py>>,
    held: Vec<Object<'py>>,
    /// Each tensor that `writable` had to copy, paired with its copy.
    copied: Vec<[Object<'py>; 2]>,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.previous_gpu.map(|gpu| self.torch.restore_gpu.call1(self.py, (gpu,))) {
            error.write_unraisable(self.py, None);
        }
    }
}

impl<'py> Call<'py> {
    /// Starts a call of `op` on the device of `first`. Fails if this build cannot run the op there.
    pub fn new(op: &str, first: &Input<'py>) -> PyResult<Self> {
        let (py, device) = (first.object.py(), first.view.device);
        let (torch, backend) = (Torch::get(py)?, Backend::select(Registry::get()?.owner(op), device)?);
        let mut queue = Queue { backend, stream: Address::default(), threads: 0 };
        let mut previous_gpu = None;
        if let Device::Cuda(gpu) = device {
            queue.stream = Address(torch.current_stream.bind(py).call1((gpu,))?.extract()?);
            previous_gpu =
                Some(torch.exchange_gpu.bind(py).call1((gpu,))?.extract()?).filter(|&old| old != gpu);
        } else {
            queue.threads = torch.thread_count.bind(py).call0()?.extract()?;
        }
        let lower = Lowering { queue, host: Allocator { py, torch, device } };
        let call = Self { py, torch, previous_gpu, lower, held: Vec::with_capacity(12), copied: Vec::new() };
        call.lower.check_quantizers()?;
        Ok(call)
    }

    /// Starts a call of an op that runs a GEMM. A back end that has never run on hardware is first tested on
    /// this GPU (see `lower/first_run`). If it fails, the call warns and takes the portable path.
    pub fn for_gemm(op: &str, first: &Input<'py>) -> PyResult<Self> {
        let mut call = Self::new(op, first)?;
        if let Some(warning) = call.lower.check_gemms()? {
            PyErr::warn(call.py, &call.py.get_type::<PyRuntimeWarning>(), &CString::new(warning)?, 1)?;
        }
        Ok(call)
    }

    /// Returns the address of `input` if it is dense and aligned, and otherwise the address of a copy that
    /// is.
    pub fn dense(&mut self, input: &Input<'py>) -> PyResult<Address> {
        self.borrow_or_copy(input, input.is_dense, false)
    }

    pub fn dense_if_given(&mut self, input: Option<&Input<'py>>) -> PyResult<Address> {
        input.map_or(Ok(Address::default()), |input| self.dense(input))
    }

    /// Checks that an optional tensor has this dtype and shape and is on the device of `other`. Returns its
    /// address as `dense` does, or null if the tensor is absent.
    pub fn checked(
        &mut self,
        name: &'static str,
        object: Option<Object<'py>>,
        dtype: DType,
        shape: &[usize],
        other: &View,
    ) -> PyResult<Address> {
        let Some(input) = Input::optional(name, object)? else { return Ok(Address::default()) };
        input.view.check_like(dtype, shape, other)?;
        self.dense(&input)
    }

    pub fn typed(&mut self, input: &Input<'py>, allowed: &[DType]) -> PyResult<Typed> {
        Ok(Typed { float: input.view.float(allowed)?, address: self.dense(input)? })
    }

    /// Like `dense`, for a tensor that a job updates in place. The job may get a copy, so the op must call
    /// `write_back` afterwards.
    pub fn writable(&mut self, input: &Input<'py>) -> PyResult<Address> {
        let address = self.dense(input)?;
        if let Some(copy) = self.held.last().filter(|held| !held.is(&input.object)) {
            self.copied.push([input.object.clone(), copy.clone()]);
        }
        Ok(address)
    }

    /// Returns the address of a tensor that this package allocated earlier, and that a job now writes. Such a
    /// tensor is never copied, so it is an error if it is not dense and aligned.
    pub fn in_place(&mut self, input: &Input<'py>) -> PyResult<Address> {
        if !input.is_dense || !input.address.0.is_multiple_of(ALIGNMENT) {
            return Err(
                Error::argument(input.view.name, "be contiguous and aligned", "another layout").into()
            );
        }
        self.dense(input)
    }

    /// Copies the results back into each tensor that `writable` had to copy.
    pub fn write_back(&self) -> PyResult<()> {
        for [tensor, copy] in &self.copied {
            let target = tensor.call_method0("detach")?.call_method1("view", (copy.getattr("dtype")?,))?;
            target.call_method1("copy_", (copy,))?;
        }
        Ok(())
    }

    /// Like `dense`, for `input` with its last two axes swapped.
    pub fn dense_transposed(&mut self, input: &Input<'py>) -> PyResult<Address> {
        self.borrow_or_copy(input, input.is_transposed, true)
    }

    fn borrow_or_copy(&mut self, input: &Input<'py>, is_dense: bool, transposed: bool) -> PyResult<Address> {
        if is_dense && input.address.0.is_multiple_of(ALIGNMENT) {
            self.held.push(input.object.clone());
            return Ok(input.address);
        }
        // These dtypes are copied as bytes. Torch cannot copy FP4 pairs any other way, and its copy of FP8
        // values may change the bits of a NaN.
        let is_bytes = matches!(input.view.dtype, DType::E2m1Pair | DType::E4m3 | DType::E5m2 | DType::E8m0);
        let dtype = if is_bytes { &DType::U8 } else { &input.view.dtype };
        let source = input.detached(transposed)?.call_method1("view", (self.torch.dtype(dtype),))?;
        let (copy, address) =
            self.empty(&self.torch.exporter.placement(input.view.name, &source)?.shape, dtype)?;
        copy.call_method1("copy_", (source,))?;
        Ok(address)
    }

    pub fn empty(&mut self, shape: &[usize], dtype: &DType) -> PyResult<(Object<'py>, Address)> {
        self.lower.host.empty(shape, dtype).inspect(|(tensor, _)| self.held.push(tensor.clone()))
    }
}
