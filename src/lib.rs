//! The host side of prime-kernels. A call's tensors are first checked and described as a [`problem`].
//! [`lower`] turns the problem into jobs, each of which is one kernel's work, and a [`backend`] runs the jobs
//! on the CPU or a GPU.
//!
//! docs/architecture.md follows one call through these layers, and defines the words that they share.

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
