//! Raw tensor views become checked problems, or an error that names the argument.

mod gemm;
mod layout;
mod view;

pub use gemm::{Format, Gemm, GemmShape, Product};
pub use layout::{Conversion, Layout, MAX_GROUPS, Nvfp4Views, Operand};
pub use view::{ALIGNMENT, Address, DType, Device, View};
