//! Converts NVFP4 codes to and from the shuffled layout, which forward-only weights use on Hopper.
//! csrc/common/shuffled.cuh explains why the bits lie where they do.

use std::array::from_fn;

use super::{Codec, DType, RUN, nvfp4};

/// The size of a run of 32 codes. Shuffling moves bits only within a run.
pub const RUN_BYTES: usize = 16;
type Run = [u8; RUN_BYTES];

/// For each of a word's four pairs of codes, the positions of the first code's bits, lowest first. The second
/// code's bits lie 16 positions further on, modulo 32.
const PLACES: [[u32; 4]; 4] = [[6, 7, 8, 15], [9, 10, 11, 18], [12, 13, 14, 21], [3, 4, 0, 1]];

/// Shuffled codes are stored as int32, so that no op can mistake them for codes in the standard layout.
pub static CODEC: Codec = Codec {
    dtypes: &[DType::I32],
    packing: 8,
    decode: |row, run, scale, factor| {
        const { assert!(RUN == RUN_BYTES) };
        (nvfp4::CODEC.decode)(&unshuffle(&row.as_chunks().0[run / 2]), run % 2, scale, factor)
    },
    bits: 4,
    block_scales: Some(nvfp4::BLOCK_SCALES),
    has_global_scales: true,
};

fn place(pair: usize, bit: usize) -> u32 {
    (PLACES[pair][bit % 4] + 16 * (bit as u32 / 4)) % 32
}

/// Shuffles one run. Byte `c` of the standard layout's word `i` becomes pair `i` of word `c`.
pub fn shuffle(run: &Run) -> Run {
    let word = |index: usize| {
        let bits = (0..4).flat_map(|pair| (0..8).map(move |bit| (pair, bit)));
        bits.fold(0, |word, (pair, bit)| {
            word | u32::from(run[4 * pair + index] >> bit & 1) << place(pair, bit)
        })
    };
    let words: [_; 4] = from_fn(|index| u32::to_le_bytes(word(index)));
    from_fn(|byte| words[byte / 4][byte % 4])
}

pub fn unshuffle(run: &Run) -> Run {
    from_fn(|byte| {
        let word = u32::from_le_bytes(run.as_chunks().0[byte % 4]);
        (0..8).fold(0, |pair, bit| pair | (word >> place(byte / 4, bit) & 1) << bit) as u8
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bit_has_a_place_of_its_own_and_comes_back() {
        let mut taken = 0;
        for bit in 0..128 {
            let run = (1u128 << bit).to_le_bytes();
            assert_eq!(unshuffle(&shuffle(&run)), run);
            taken |= u128::from_le_bytes(shuffle(&run));
        }
        assert_eq!(taken, u128::MAX);
    }
}
