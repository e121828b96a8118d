//! A tensor map: what TMA knows of a tensor in global memory, and of the boxes that it copies.

use std::ops::Range;

use crate::{Result, ensure};

pub const MAP_BYTES: usize = 128;
/// The first word of every encoded map, by which a wrong address is detected. The hardware's encoding is not
/// published, so `to_words` uses one of our own.
const MARK: u64 = 0x7e45_0a3a_9e1d_c0de;

/// The arguments of `cuTensorMapEncodeTiled`, for a map that has no interleave and reads zeros beyond its
/// bounds. Dimension 0 is dense.
#[derive(Clone, Debug, Default)]
pub struct TensorMap {
    pub address: u64,
    pub rank: usize,
    pub element_bits: u64,
    /// Whether the type is the manual's `.b4x16_p64`. In shared memory, a gap of eight bytes then follows each
    /// sixteen elements of four bits.
    pub has_gaps: bool,
    pub extents: [u64; 5],
    /// The strides in bytes, from dimension 1 on.
    pub strides: [u64; 4],
    pub box_extents: [u64; 5],
    /// 32, 64 or 128, or 16 for no swizzle.
    pub swizzle_bytes: u64,
}

/// Returns where the byte at a shared `address` lies after swizzling. The index of its 16-byte chunk is XORed
/// with the low bits of the index of its 128-byte row.
pub fn swizzled(address: usize, swizzle_bytes: usize) -> usize {
    address ^ (address >> 3 & (swizzle_bytes - 16))
}

impl TensorMap {
    /// Checks the limits that the driver's manual gives.
    pub fn check(&self) -> Result<()> {
        ensure!((1..=5).contains(&self.rank), "a tensor map cannot have {} dimensions", self.rank);
        let is_valid = self.address.is_multiple_of(16)
            && self.extents[..self.rank].iter().all(|extent| (1..=1 << 32).contains(extent))
            && self.strides[..self.rank - 1].iter().all(|&stride| stride % 16 == 0 && stride < 1 << 40)
            && self.box_extents[..self.rank].iter().all(|extent| (1..=256).contains(extent))
            && (self.extents[0] * self.element_bits).is_multiple_of(8)
            && self.box_row_bytes().is_multiple_of(16)
            // The driver also takes a box that is narrower than its swizzle, but no kernel here has one.
            && (self.swizzle_bytes == 16 || self.in_shared(self.box_row_bytes()) == self.swizzle_bytes as usize)
            && (!self.has_gaps || self.allows_gaps());
        ensure!(is_valid, "this tensor map is not valid: {self:?}");
        Ok(())
    }

    fn allows_gaps(&self) -> bool {
        self.address.is_multiple_of(32)
            && self.extents[0].is_multiple_of(128)
            && self.strides[..self.rank - 1].iter().all(|stride| stride.is_multiple_of(32))
            && self.box_extents[0] == 128
    }

    /// The shared memory that this many bytes of the tensor take.
    pub(crate) fn in_shared(&self, bytes: usize) -> usize {
        bytes << u32::from(self.has_gaps)
    }

    /// Encodes the map. The second word has all its bits set and means nothing, because host code may clear a
    /// bit in it to work around the real driver (see src/cuda/gemm/tensor_map.rs).
    pub fn to_words(&self) -> [u64; MAP_BYTES / 8] {
        let boxes = self.box_extents.iter().rev().fold(0, |all, extent| all << 12 | extent);
        let mut words = vec![
            MARK,
            u64::MAX,
            self.address,
            self.rank as u64,
            self.element_bits | u64::from(self.has_gaps) << 8,
            self.swizzle_bytes,
            boxes,
        ];
        words.extend(self.extents.iter().chain(&self.strides));
        words.try_into().expect("sixteen words")
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        ensure!(word(0) == MARK, "there is no tensor map at this address");
        Ok(Self {
            address: word(2),
            rank: word(3) as usize,
            element_bits: word(4) & 0xFF,
            has_gaps: word(4) >> 8 == 1,
            swizzle_bytes: word(5),
            box_extents: std::array::from_fn(|axis| word(6) >> (12 * axis) & 0xFFF),
            extents: std::array::from_fn(|axis| word(7 + axis)),
            strides: std::array::from_fn(|axis| word(12 + axis)),
        })
    }

    fn box_row_bytes(&self) -> usize {
        (self.box_extents[0] * self.element_bits / 8) as usize
    }

    pub(crate) fn box_bytes(&self) -> usize {
        self.box_row_bytes() * self.box_extents[1..self.rank].iter().product::<u64>() as usize
    }

    /// Returns the part of each row of the box at `corner` that lies within the tensor, as a global address
    /// and a range of bytes in the box.
    pub(crate) fn runs(&self, corner: &[i64]) -> Result<Vec<(u64, Range<usize>)>> {
        self.check()?;
        ensure!(corner.len() == self.rank, "{} coordinates for {} dimensions", corner.len(), self.rank);
        let (bits, row_bytes) = (self.element_bits as i64, self.box_row_bytes());
        ensure!(corner[0] * bits % 128 == 0, "a box must start at a multiple of 16 bytes, not at {corner:?}");
        ensure!(!self.has_gaps || corner[0] % 128 == 0, "a box with gaps cannot start at {corner:?}");
        let left = corner[0] * bits / 8;
        let (first, end) = (left.max(0), (left + row_bytes as i64).min(self.extents[0] as i64 * bits / 8));
        let run = |row: usize| {
            let (mut address, mut rest) = (self.address + first as u64, row as u64);
            for (axis, start) in corner.iter().enumerate().skip(1) {
                let coordinate = u64::try_from(start + (rest % self.box_extents[axis]) as i64).ok();
                let coordinate = coordinate.filter(|&own| own < self.extents[axis])?;
                address = address.wrapping_add(coordinate.wrapping_mul(self.strides[axis - 1]));
                rest /= self.box_extents[axis];
            }
            let offset = row * row_bytes + (first - left) as usize;
            Some((address, offset..offset + (end - first) as usize))
        };
        Ok((0..self.box_bytes() / row_bytes).filter(|_| first < end).filter_map(run).collect())
    }
}
