//! How `tcgen05` finds a matrix in shared memory. The fields are those of CUTLASS's `UMMA::SmemDescriptor`,
//! and the layouts are the canonical ones that its `make_umma_desc` lists.

use crate::machine::shared_address;
use crate::tensor_map::swizzled;
use crate::{Result, ensure};

#[derive(Clone, Copy)]
pub struct MatrixDescriptor {
    start: usize,
    leading_bytes: usize,
    stride_bytes: usize,
    /// The width of the swizzle: 32, 64 or 128, or 16 for no swizzle.
    swizzle_bytes: usize,
}

impl MatrixDescriptor {
    pub fn new(bits: u64) -> Result<Self> {
        let bytes = |shift: u32| (bits >> shift & 0x3FFF) as usize * 16;
        // The version must be 1. A base offset and the absolute mode of the leading offset are not supported.
        ensure!(bits >> 46 & 0x7FFF == 1 && bits >> 61 & 1 == 0, "unknown matrix descriptor {bits:#x}");
        let swizzle_bytes = [16, 128, 64, 32][(bits >> 62) as usize];
        Ok(Self { start: bytes(0), leading_bytes: bytes(16), stride_bytes: bytes(32), swizzle_bytes })
    }

    /// The address of a row's first or second 16 bytes, in a matrix that is dense along K.
    pub fn along_k(self, rank: usize, row: usize, chunk: usize) -> u64 {
        let chunk_bytes = if self.swizzle_bytes == 16 { self.leading_bytes } else { 16 };
        self.address(rank, row % 8 * self.swizzle_bytes + row / 8 * self.stride_bytes + chunk * chunk_bytes)
    }

    /// The address of a byte in a matrix that is dense along M or N. The values of all rows at index `k` form
    /// one line, and `byte` counts along that line.
    pub fn along_rows(self, rank: usize, byte: usize, k: usize) -> u64 {
        let (width, leading, stride) = (self.swizzle_bytes, self.leading_bytes, self.stride_bytes);
        let (across, down) = if width == 16 { (stride, leading) } else { (leading, stride) };
        self.address(rank, byte % width + byte / width * across + k % 8 * width + k / 8 * down)
    }

    fn address(self, rank: usize, offset: usize) -> u64 {
        shared_address(rank, swizzled(self.start + offset, self.swizzle_bytes))
    }
}
