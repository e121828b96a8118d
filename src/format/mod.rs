//! Number formats, the scale layout, the quantization recipes and the activations. docs/numerics.md specifies them.

pub mod activation;
pub mod e2m1;
pub mod e4m3;
pub mod e5m2;
pub mod e8m0;
pub mod float;
pub mod mxfp8;
pub mod nvfp4;
mod reciprocal;
pub mod scale_layout;

/// A block-scaled format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Nvfp4,
    Mxfp8,
}

impl Format {
    /// The values that share a scale.
    pub fn block(self) -> usize {
        match self {
            Self::Nvfp4 => nvfp4::BLOCK,
            Self::Mxfp8 => mxfp8::BLOCK,
        }
    }

    pub fn codes_per_byte(self) -> usize {
        match self {
            Self::Nvfp4 => 2,
            Self::Mxfp8 => 1,
        }
    }
}
