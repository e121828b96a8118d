//! Raw tensor views become checked problems, or an error that names the argument.

mod gemm;
mod layer;
mod layout;
mod mxfp8_rows;
mod routing;
mod view;

pub use gemm::{Gemm, GemmShape, Precision, Product};
pub use layer::{Backward, DOT_VALUES, FactorViews, Gather, GatherRows, RoundRows, Step};
pub use layout::{Layout, MAX_GROUPS, Operand, PackedViews, Rows, Values};
pub use mxfp8_rows::{Mxfp8Rows, RowsShape};
pub use routing::{Alignment, Combine, NO_POSITION, Slots, Sort, SortShape, SumDots};
pub use view::{ALIGNMENT, Address, DType, Device, View};
