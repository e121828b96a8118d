//! Defines the fingerprint by which a cache detects that its weights have changed. A fingerprint is a hash of
//! a fixed sample of the weights' bytes. csrc/quantize/refresh.cu computes the same hash on a GPU.

/// Each sample is one piece of this many consecutive bytes, which is the least that a GPU reads from memory.
pub const PIECE_BYTES: usize = 32;
/// Suppose that one value in a thousand of a matrix changes. In the worst case the changes fill whole pieces,
/// and about 8 samples land on a changed piece. The chance that no sample does is then 1 in 3600. If the
/// changed values are scattered, about 130 samples see them.
const SAMPLES_PER_MATRIX: usize = 8192;
/// 2^32 divided by the golden ratio.
const GOLDEN: u32 = 0x9E37_79B9;

/// Says where the samples of a tensor lie. They are spaced evenly down its rows, and move across a row in
/// steps of the golden ratio. Such a lattice leaves no large rectangle empty. So any range of rows, range of
/// columns or block that covers a thousandth of a matrix holds at least one sample.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub bytes: usize,
    pub count: u32,
    pub row_bytes: usize,
    pub row_pieces: u32,
    /// The number of rows from one sample to the next, as a fixed-point number with 32 fractional bits.
    pub row_step: u64,
}

impl Sample {
    pub fn new(bytes: usize, row_bytes: usize, matrices: usize) -> Self {
        let (pieces, wanted) =
            (bytes.div_ceil(PIECE_BYTES), matrices.saturating_mul(SAMPLES_PER_MATRIX).min(1 << 30));
        // A small tensor is read whole, by treating each piece as a row.
        let row_bytes = if pieces <= wanted { PIECE_BYTES } else { row_bytes.clamp(PIECE_BYTES, bytes) };
        let (count, rows) = (pieces.min(wanted), bytes.div_ceil(row_bytes));
        let row_step = (((rows as u128) << 32) / count.max(1) as u128) as u64;
        Self {
            bytes,
            count: count as u32,
            row_bytes,
            row_pieces: row_bytes.div_ceil(PIECE_BYTES) as u32,
            row_step,
        }
    }

    /// Returns the offset of a sample's first byte. In a short last row, the offset may be past the tensor's
    /// end.
    pub fn start(&self, sample: u32) -> usize {
        let row = u64::from(sample).wrapping_mul(self.row_step) >> 32;
        let piece = (u64::from(sample.wrapping_mul(GOLDEN)) * u64::from(self.row_pieces)) >> 32;
        row as usize * self.row_bytes + piece as usize * PIECE_BYTES
    }

    /// Hashes one sample of `tensor`. Bytes past its end count as zeros.
    pub fn hash(&self, tensor: &[u8], sample: u32) -> u64 {
        let (rest, mut piece) = (tensor.get(self.start(sample)..).unwrap_or_default(), [0; PIECE_BYTES]);
        let length = rest.len().min(PIECE_BYTES);
        piece[..length].copy_from_slice(&rest[..length]);
        piece
            .as_chunks()
            .0
            .iter()
            .fold(mix(sample.into()), |hash, &word| mix(hash ^ u64::from_le_bytes(word)))
    }
}

/// Makes the fingerprint from the sum of the samples' hashes, and from a `salt` that carries what the host
/// knows of changes. A fingerprint is always odd, so zero can stand for an empty cache.
pub fn salted(sum: u64, salt: u64) -> u64 {
    sum.wrapping_add(mix(salt)) | 1
}

/// The finalizer of SplitMix64.
fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let word = (word ^ word >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    word ^ word >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_tensor_is_read_whole() {
        let sample = Sample::new(1000, 100, 1);
        let starts: Vec<_> = (0..sample.count).map(|index| sample.start(index)).collect();
        assert_eq!(starts, (0..1000).step_by(PIECE_BYTES).collect::<Vec<_>>());
    }

    #[test]
    fn every_rectangle_of_a_thousandth_of_an_expert_has_a_sample() {
        for (rows, width) in [(1536usize, 2048usize), (2048, 768), (4096, 7168), (2880, 2880), (14336, 4096)]
        {
            let (experts, pieces) = (3, 2 * width / PIECE_BYTES);
            let sample = Sample::new(experts * rows * 2 * width, 2 * width, experts);
            let places: Vec<_> = (0..sample.count)
                .map(|index| sample.start(index) / PIECE_BYTES)
                .map(|piece| (piece / pieces, piece % pieces))
                .collect();
            for wide in [1, 2, 3, 5, 8, 13, pieces / 3, pieces / 2, pieces] {
                let tall = (rows * pieces).div_ceil(1000 * wide);
                for left in 0..=pieces - wide {
                    let inside = places.iter().filter(|place| (left..left + wide).contains(&place.1));
                    let met: Vec<_> = inside.map(|place| place.0).chain([experts * rows]).collect();
                    assert!(
                        met[0] < tall && met.windows(2).all(|pair| pair[1] - pair[0] <= tall),
                        "{rows} {wide}"
                    );
                }
            }
        }
    }
}
