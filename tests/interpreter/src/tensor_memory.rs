//! A block's tensor memory on sm_100: 128 lanes by 512 columns of 32 bits, which it allocates by the column.

use crate::{Result, ensure};

const LANES: usize = 128;
const COLUMNS: usize = 512;

#[derive(Default)]
pub struct TensorMemory {
    /// The cells, one lane after another. This is empty before the first allocation.
    cells: Vec<u32>,
    /// The first column and the number of columns of each allocation.
    allocations: Vec<(usize, usize)>,
    pub has_relinquished: bool,
    /// The number of allocations that this block has made. In a pair, `awaits_peer` is set until the other
    /// block has made as many.
    pub allocations_made: usize,
    pub awaits_peer: bool,
}

/// The lane and the column of an address.
pub fn split(address: u32) -> (usize, usize) {
    (address as usize >> 16, address as usize & 0xFFFF)
}

impl TensorMemory {
    /// Allocates `count` columns. Returns the first, or `None` if the caller has to wait for room.
    pub fn allocate(&mut self, count: usize) -> Result<Option<usize>> {
        ensure!(
            count.is_power_of_two() && (32..=COLUMNS).contains(&count),
            "{count} columns cannot be allocated"
        );
        ensure!(!self.has_relinquished, "the block has given up its right to allocate tensor memory");
        let is_free =
            |&first: &usize| self.allocations.iter().all(|&(a, b)| a + b <= first || first + count <= a);
        let first = (0..COLUMNS).step_by(count).find(is_free);
        self.allocations.extend(first.map(|first| (first, count)));
        self.allocations_made += usize::from(first.is_some());
        self.cells.resize(LANES * COLUMNS, u32::MAX);
        Ok(first)
    }

    pub fn free(&mut self, first: usize, count: usize) -> Result<()> {
        ensure!(self.allocations.contains(&(first, count)), "{count} columns at {first} were not allocated");
        self.allocations.retain(|&(own, _)| own != first);
        Ok(())
    }

    pub fn is_free(&self) -> bool {
        self.allocations.is_empty()
    }

    /// `count` columns of one lane.
    pub fn cells(&mut self, lane: usize, column: usize, count: usize) -> Result<&mut [u32]> {
        let is_allocated = self.allocations.iter().any(|&(a, b)| a <= column && column + count <= a + b);
        ensure!(
            is_allocated && lane < LANES,
            "{count} columns at {column} of lane {lane} are out of bounds in tensor memory"
        );
        Ok(&mut self.cells[lane * COLUMNS + column..][..count])
    }
}
