//! Number formats, the scale layout and the quantization recipes. docs/numerics.md specifies them.

pub mod e2m1;
pub mod e4m3;
pub mod nvfp4;
mod reciprocal;
pub mod scale_layout;
