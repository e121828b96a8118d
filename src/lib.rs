//! The host side of prime-kernels. Tensors are checked into a [`problem`]. [`lower`] turns that into jobs, which a
//! [`backend`] runs.

pub mod backend;
mod cpu;
mod cuda;
pub mod error;
pub mod format;
pub mod lower;
pub mod manifest;
pub mod problem;
#[cfg(feature = "python")]
mod python;
pub mod registry;
