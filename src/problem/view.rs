//! Describes a tensor argument by its name, dtype, device and shape, and checks those.

use std::fmt;

use crate::error::{Error, Result};
use crate::format::DType;
use crate::format::float::Float;

/// The alignment in bytes that kernels need of a tensor, because they load and store 16 bytes at a time.
pub const ALIGNMENT: usize = 16;

/// An address in the CPU's or a GPU's memory. The default is null, which stands for an absent tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address(pub usize);

impl Address {
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn pointer<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => write!(out, "cpu"),
            Self::Cuda(ordinal) => write!(out, "cuda:{ordinal}"),
        }
    }
}

/// What is known of a tensor argument without reading its values.
#[derive(Clone, Debug)]
pub struct View {
    /// The name by which errors refer to the argument.
    pub name: &'static str,
    pub dtype: DType,
    pub device: Device,
    pub shape: Vec<usize>,
    /// Whether `shape` has the tensor's last two axes swapped. Errors swap the axes back, so that they show
    /// the shape that the caller passed.
    pub is_swapped: bool,
}

impl View {
    /// Checks the dtype and the rank, and returns the shape. `axes` names the axes in the error, as in
    /// `"[M, K]"`.
    pub(super) fn dims<const RANK: usize>(
        &self,
        dtypes: &[DType],
        axes: impl fmt::Display,
    ) -> Result<[usize; RANK]> {
        self.check_dtype(dtypes)?;
        self.shape.as_slice().try_into().map_err(|_| {
            let wanted = format!("have shape {axes}");
            self.wrong_shape(if self.is_swapped { wanted.replace("K, N", "N, K") } else { wanted })
        })
    }

    pub(super) fn check_dtype(&self, dtypes: &[DType]) -> Result<()> {
        if dtypes.contains(&self.dtype) {
            return Ok(());
        }
        Err(Error::DType { name: self.name, wanted: DType::list(dtypes), got: self.dtype.name().into() })
    }

    /// Checks that the dtype is one of `allowed`, and returns it as a floating-point type.
    pub fn float(&self, allowed: &[DType]) -> Result<Float> {
        self.check_dtype(allowed)?;
        self.dtype.float(self.name, allowed)
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Checks that the tensor has `dtype`, is on the device of `other`, and has either a single value or one
    /// of `shapes`. Returns false if it has a single value, and true otherwise.
    pub fn check_one_or_each(&self, dtype: DType, shapes: &[&[usize]], other: &View) -> Result<bool> {
        self.check_dtype(&[dtype])?;
        other.check_beside(&[self])?;
        if self.count() != 1 && !shapes.contains(&&self.shape[..]) {
            let shapes: String = shapes.iter().map(|shape| format!("shape {shape:?} or ")).collect();
            return Err(self.wrong_shape(format!("have {shapes}one value")));
        }
        Ok(self.count() != 1)
    }

    /// Checks that the tensor has exactly `shape`, which follows from other arguments.
    pub fn check_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape == shape {
            return Ok(());
        }
        Err(self.wrong_shape(format!("have shape {:?} to match the other arguments", self.as_passed(shape))))
    }

    /// Checks that the tensor has exactly this dtype and shape, and is on the device of `other`.
    pub fn check_like(&self, dtype: DType, shape: &[usize], other: &View) -> Result<()> {
        self.check_dtype(&[dtype])?;
        self.check_shape(shape)?;
        other.check_beside(&[self])
    }

    /// Checks that each of `others` is on this tensor's device.
    pub fn check_beside(&self, others: &[&View]) -> Result<()> {
        match others.iter().find(|other| other.device != self.device) {
            None => Ok(()),
            Some(other) => {
                let wanted = format!("be on {}, the device of {}", self.device, self.name);
                Err(Error::argument(other.name, wanted, other.device))
            }
        }
    }

    pub(super) fn wrong_shape(&self, wanted: impl fmt::Display) -> Error {
        Error::argument(self.name, wanted, format!("shape {:?}", self.as_passed(&self.shape)))
    }

    /// Returns `shape` with its axes in the order in which the caller passed them.
    fn as_passed(&self, shape: &[usize]) -> Vec<usize> {
        match shape {
            [outer @ .., rows, columns] if self.is_swapped => [outer, &[*columns, *rows]].concat(),
            _ => shape.to_vec(),
        }
    }
}
