//! Checks a call's tensors and describes the work to be done.
//!
//! A [`View`] is what is known of one tensor argument. The constructors here check views against one another,
//! and return either a shape that the back ends can rely on or an error that names the wrong argument. A
//! checked shape together with the tensors' addresses is a "problem", such as a [`Gemm`]. Nothing here reads
//! a tensor's values.

mod adamw;
mod cast;
mod forward;
mod gemm;
mod job;
mod layer;
mod layout;
mod mxfp8_rows;
mod refresh;
mod rmsnorm;
mod routing;
mod view;

pub use adamw::{AdamW, AdamWOptions, AdamWTensor, AdamWViews, WeightCopy};
pub use cast::{CastTarget, Partials, Typed};
pub use forward::{Layer, LayerShape, Lora};
pub use gemm::{Adapters, Gemm, GemmShape, LowRank, Product, Unquantized};
pub use job::Job;
pub use layer::{Backward, Bounded, DOT_VALUES, Epilogue, Gather, GatherRows, Quantized, RoundRows};
pub use layout::{
    BF16_WIDTH_MULTIPLE, Layout, MAX_EXPERT_VALUES, MAX_GROUPS, MAX_WIDTH, Operand, OperandViews,
    PACKED_WIDTH_MULTIPLE, Rows, Values,
};
pub use mxfp8_rows::{Mxfp8Rows, RowsShape};
pub use refresh::{FindChanges, Fp8Copies, Fp8Copy, PackWeights, WATCHED_TENSORS, Watched};
pub use rmsnorm::RmsNorm;
pub use routing::{Alignment, Combine, Ids, NO_POSITION, Slots, Sort, SortShape, SumDots, TILE_COUNTERS};
pub use view::{ALIGNMENT, Address, Device, View};
