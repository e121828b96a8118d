//! Number formats, the scale layout, the quantization recipes and the activations. docs/numerics.md specifies them.

pub mod activation;
mod dtype;
pub mod e2m1;
pub mod e4m3;
pub mod e5m2;
pub mod e8m0;
pub mod fingerprint;
pub mod float;
pub mod forward;
pub mod fp8_block;
pub mod mxfp8;
pub mod nvfp4;
pub mod reciprocal;
pub mod scale_layout;
pub mod shuffled;

pub use dtype::DType;

use crate::error::{Result, choose};

/// The format of a GEMM's operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    Nvfp4,
    /// NVFP4 in the layout of forward-only weights.
    ShuffledNvfp4,
    Mxfp8,
    Fp8Block,
    E4m3,
    E5m2,
}

/// The CPU decodes this many values at a time. No block is smaller.
pub const RUN: usize = 16;

/// How a format is stored and decoded. Checks, shapes, tensor maps and the CPU's GEMM all follow from this.
pub struct Codec {
    pub bits: usize,
    /// The dtypes that the codes may have. New tensors get the first.
    pub dtypes: &'static [DType],
    /// The values in one element of the tensor of codes.
    pub packing: usize,
    pub block_scales: Option<BlockScales>,
    pub has_global_scales: bool,
    /// From a row's bytes, the index of a run in it, the bits of the run's block scale and a factor: `code * (scale * factor)`.
    pub decode: fn(&[u8], usize, u32, f32) -> [f32; RUN],
}

/// Which values share a scale. The scales lie in the tiles of [`scale_layout`], which hold four bytes of each row.
pub struct BlockScales {
    /// The values of a row in one block.
    pub block: usize,
    pub dtype: DType,
    /// The size of one scale.
    pub bytes: usize,
}

impl BlockScales {
    /// The bytes of scales that a row of `width` values has, without padding.
    pub fn row_bytes(&self, width: usize) -> usize {
        width.div_ceil(self.block) * self.bytes
    }

    /// The rows and columns of scales that a matrix of `rows` by `width` values has, with any padding.
    pub fn shape(&self, rows: usize, width: usize) -> [usize; 2] {
        [scale_layout::padded_rows(rows), scale_layout::padded_blocks(self.row_bytes(width)) / self.bytes]
    }
}

impl Format {
    pub fn codec(self) -> &'static Codec {
        match self {
            Self::Bf16 => &float::BF16,
            Self::Nvfp4 => &nvfp4::CODEC,
            Self::ShuffledNvfp4 => &shuffled::CODEC,
            Self::Mxfp8 => &mxfp8::CODEC,
            Self::Fp8Block => &fp8_block::CODEC,
            Self::E4m3 => &float::E4M3,
            Self::E5m2 => &float::E5M2,
        }
    }

    /// The format whose name Python gave in the argument `name`.
    pub fn from_tag(name: &'static str, tag: &str) -> Result<Self> {
        choose(
            name,
            tag,
            [
                ("bf16", Self::Bf16),
                ("nvfp4", Self::Nvfp4),
                ("mxfp8", Self::Mxfp8),
                ("fp8_block", Self::Fp8Block),
            ],
        )
    }

    /// The same for the weights of a forward product, which may be shuffled.
    pub fn of_weights(name: &'static str, tag: &str) -> Result<Self> {
        if tag == "nvfp4_shuffled" { Ok(Self::ShuffledNvfp4) } else { Self::from_tag(name, tag) }
    }

    /// The format that has the same values in the standard layout.
    pub fn standard(self) -> Self {
        if self == Self::ShuffledNvfp4 { Self::Nvfp4 } else { self }
    }

    /// The values of a row that share a scale.
    pub fn block(self) -> Option<usize> {
        self.codec().block_scales.as_ref().map(|scales| scales.block)
    }

    pub fn is_plain_fp8(self) -> bool {
        matches!(self, Self::E4m3 | Self::E5m2)
    }

    pub fn is_block_scaled(self) -> bool {
        self.block().is_some()
    }

    pub fn packing(self) -> usize {
        self.codec().packing
    }

    /// The values that this many bytes of codes hold.
    pub fn values(self, bytes: usize) -> usize {
        bytes * 8 / self.codec().bits
    }

    pub fn bytes(self, values: usize) -> usize {
        values * self.codec().bits / 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shape_of_the_scales_follows_from_their_description() {
        assert_eq!(fp8_block::CODEC.block_scales.as_ref().unwrap().shape(136, 160), [256, 2]);
        assert_eq!(nvfp4::CODEC.block_scales.as_ref().unwrap().shape(136, 160), [256, 12]);
    }
}
