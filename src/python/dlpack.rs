//! Finds a tensor's device, address, shape and strides with one call of DLPack's C interface. Torch's Python
//! interface would take four calls.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::Error;
use crate::problem::{Address, Device};

const MAJOR_VERSION: u32 = 1;
// These three are values of dlpack.h's `DLDeviceType`.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
/// A tensor whose storage was freed reports its offset into that storage as its address. Only addresses below
/// this limit are checked for that, which spares nearly all real tensors the check's calls into Python.
const LARGEST_OFFSET: usize = 1 << 40;

type Export = unsafe extern "C" fn(*mut PyObject, *mut DlTensor) -> i32;

/// The first fields of dlpack.h's `DLPackExchangeAPI`, up to the one function that is used here.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    _previous: *const c_void,
    _owning_functions: [*const c_void; 3],
    export: Option<Export>,
}

/// The layout of dlpack.h's `DLTensor`.
#[repr(C)]
struct DlTensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    rank: i32,
    /// This field is not used, because torch reports `uint4` and similar dtypes here as `uint8`.
    _dtype: u32,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// Where a tensor's values lie in memory.
pub struct Placement {
    pub device: Device,
    pub address: Address,
    pub shape: Vec<usize>,
    pub is_dense: bool,
    /// Whether swapping the last two axes of this 2-D or 3-D tensor gives a dense one.
    pub is_transposed: bool,
}

/// Torch's C function that describes a tensor without taking ownership of it.
pub struct Exporter(Export);

impl Exporter {
    pub fn new(tensor_class: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = tensor_class.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        let api = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<ExchangeApi>().as_ptr();
        // SAFETY: every version of the table starts with its version number, and `export` is read only if the
        // major version is the one whose layout `ExchangeApi` has.
        let export = unsafe { if (*api).version[0] == MAJOR_VERSION { (*api).export } else { None } };
        let missing =
            || format!("This torch lacks the C interface of DLPack {MAJOR_VERSION}: use another version.");
        Ok(Self(export.ok_or_else(|| Error::Unavailable(missing()))?))
    }

    pub fn placement(&self, name: &'static str, object: &Bound<'_, PyAny>) -> PyResult<Placement> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: this thread holds the GIL. Torch checks the object's type, and raises or fills `tensor`.
        let tensor = match unsafe { self.0(object.as_ptr(), tensor.as_mut_ptr()) } {
            // SAFETY: a status of zero means that torch filled `tensor`.
            0 => unsafe { tensor.assume_init() },
            _ => return Err(PyErr::fetch(object.py())),
        };
        let [shape, strides] = [tensor.shape, tensor.strides].map(|sizes| match tensor.rank as usize {
            0 => &[],
            // SAFETY: the shape and the strides each have `rank` entries, which stay valid until Python code
            // runs again.
            rank => unsafe { std::slice::from_raw_parts(sizes, rank) },
        });
        let device = match tensor.device_type {
            CPU | PINNED => Device::Cpu,
            CUDA => Device::Cuda(tensor.device_id as usize),
            _ => {
                return Err(Error::argument(
                    name,
                    "be on the CPU or an NVIDIA GPU",
                    object.getattr("device")?,
                )
                .into());
            }
        };
        let placement = Placement {
            device,
            address: Address(tensor.data + tensor.byte_offset as usize),
            shape: shape.iter().map(|&size| size as usize).collect(),
            is_dense: is_dense(shape, strides),
            is_transposed: is_transposed(shape, strides),
        };
        if placement.address.0 < LARGEST_OFFSET && !placement.shape.contains(&0) && is_freed(object)? {
            let got = "one whose storage was freed, as FSDP does between a module's forward and backward";
            return Err(Error::argument(name, "be a tensor with memory", got).into());
        }
        Ok(placement)
    }
}

fn is_freed(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(tensor.call_method0("untyped_storage")?.call_method0("nbytes")?.extract::<usize>()? == 0)
}

/// Whether the tensor is contiguous in row-major order. The stride of an axis of size one is ignored, since
/// no address depends on it.
fn is_dense(shape: &[i64], strides: &[i64]) -> bool {
    let mut axes = shape.iter().zip(strides).rev().filter(|&(&size, _)| size != 1);
    shape.contains(&0)
        || axes.try_fold(1, |inner, (size, &stride)| (stride == inner).then(|| inner * size)).is_some()
}

fn is_transposed(shape: &[i64], strides: &[i64]) -> bool {
    match (shape, strides) {
        (&[count, rows, columns], &[outer, 1, inner]) => {
            inner == rows && (count == 1 || outer == rows * columns)
        }
        (&[rows, _], &[1, inner]) => inner == rows,
        _ => false,
    }
}
