//! Raw tensor views become checked problems, or an error that names the argument.

mod gemm;
mod layout;
mod mxfp8_rows;
mod view;

pub use gemm::{Gemm, GemmShape, Precision, Product};
pub use layout::{Layout, MAX_GROUPS, Operand, PackedViews, Rows, Values};
pub use mxfp8_rows::{Mxfp8Rows, RowsShape};
pub use view::{ALIGNMENT, Address, DType, Device, View};
