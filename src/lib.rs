//! The host side of prime-kernels. Tensors are checked into a [`problem`], which a [`backend`] then runs.

pub mod backend;
mod cpu;
mod cuda;
pub mod error;
pub mod format;
pub mod manifest;
pub mod problem;
#[cfg(feature = "python")]
mod python;
pub mod registry;
