//! Defines the number formats, the layout of block scales, the quantization recipes and the activation
//! functions. docs/numerics.md specifies the first three.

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
pub mod interleaved;
pub mod mxfp4;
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
    /// NVFP4 in the [`shuffled`] layout, which forward-only weights use on Hopper.
    ShuffledNvfp4,
    /// NVFP4 weights as they multiply FP8 activations: see [`nvfp4::ROUNDED_CODEC`].
    RoundedNvfp4,
    Mxfp4,
    Mxfp8,
    Fp8Block,
    /// MXFP8 activations in the [`interleaved`] layout, in which Hopper multiplies them by four-bit weights.
    InterleavedFp8,
    E4m3,
    E5m2,
}

/// The CPU decodes a run of this many values at a time. No format has a smaller block, so a run has one
/// scale.
pub const RUN: usize = 16;

/// Describes how a format is stored and decoded. The argument checks, the shapes, the tensor maps and the
/// CPU's GEMM are all derived from this description.
pub struct Codec {
    /// The size of one code.
    pub bits: usize,
    /// The dtypes that the codes may have. New tensors get the first.
    pub dtypes: &'static [DType],
    /// The number of codes in one element of the tensor that holds them.
    pub packing: usize,
    pub block_scales: Option<BlockScales>,
    pub has_global_scales: bool,
    /// Decodes one run to `code * (scale * factor)`. The arguments are the row's bytes, the run's index in
    /// the row, the bits of the run's block scale, and the factor.
    pub decode: fn(&[u8], usize, u32, f32) -> [f32; RUN],
}

/// Describes a format's block scales. They lie in the tiles of [`scale_layout`], each of which holds four
/// bytes for each of its rows.
pub struct BlockScales {
    /// The number of consecutive values of a row that share a scale.
    pub block: usize,
    pub dtype: DType,
    /// The size of one scale.
    pub bytes: usize,
}

impl BlockScales {
    /// Returns how many bytes of scales a row of `width` values has, without padding.
    pub fn row_bytes(&self, width: usize) -> usize {
        width.div_ceil(self.block) * self.bytes
    }

    /// Returns the shape of the tensor of scales, with padding, for a matrix of `rows` by `width` values.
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
            Self::RoundedNvfp4 => &nvfp4::ROUNDED_CODEC,
            Self::Mxfp4 => &mxfp4::CODEC,
            Self::Mxfp8 => &mxfp8::CODEC,
            Self::InterleavedFp8 => &interleaved::CODEC,
            Self::Fp8Block => &fp8_block::CODEC,
            Self::E4m3 => &float::E4M3,
            Self::E5m2 => &float::E5M2,
        }
    }

    /// Parses the format's name `tag`. `name` is the argument that an error message blames.
    pub fn from_tag(name: &'static str, tag: &str) -> Result<Self> {
        choose(
            name,
            tag,
            [
                ("bf16", Self::Bf16),
                ("nvfp4", Self::Nvfp4),
                ("mxfp4", Self::Mxfp4),
                ("mxfp8", Self::Mxfp8),
                ("fp8_block", Self::Fp8Block),
            ],
        )
    }

    /// Parses as [`Self::from_tag`] does, but also accepts shuffled NVFP4, which only a forward's weights can
    /// be.
    pub fn of_weights(name: &'static str, tag: &str) -> Result<Self> {
        if tag == "nvfp4_shuffled" { Ok(Self::ShuffledNvfp4) } else { Self::from_tag(name, tag) }
    }

    /// Returns the format that holds the same values in the standard, unshuffled layout.
    pub fn standard(self) -> Self {
        if self == Self::ShuffledNvfp4 { Self::Nvfp4 } else { self }
    }

    /// Returns the format whose values these weights have when they multiply activations in the format `rows`.
    pub fn multiplying(self, rows: Self) -> Self {
        if self == Self::Nvfp4 && rows == Self::Mxfp8 { Self::RoundedNvfp4 } else { self }
    }

    /// Returns how many values of a row share a block scale, or `None` if the format has no block scales.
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

    /// Returns how many values fit in this many bytes of codes.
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
