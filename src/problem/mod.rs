//! Raw tensor views become checked problems, or an error that names the argument.

mod adamw;
mod cast;
mod gemm;
mod layer;
mod layout;
mod mxfp8_rows;
mod rmsnorm;
mod routing;
mod view;

pub use adamw::{AdamW, AdamWOptions, AdamWTensor, AdamWViews, WeightCopy};
pub use cast::{CastTarget, Partials, Typed};
pub use gemm::{FactorViews, Fp8Scaling, Gemm, GemmShape, Precision, Product};
pub use layer::{Backward, Bounded, DOT_VALUES, Epilogue, Gather, GatherRows, RoundRows};
pub use layout::{Layout, MAX_GROUPS, Operand, PackedViews, Rows, Values};
pub use mxfp8_rows::{Mxfp8Rows, RowsShape};
pub use rmsnorm::RmsNorm;
pub use routing::{Alignment, Combine, NO_POSITION, Slots, Sort, SortShape, SumDots};
pub use view::{ALIGNMENT, Address, DType, Device, View};
