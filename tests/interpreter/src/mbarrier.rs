//! An mbarrier. A phase ends when all its arrivals have come, and all the bytes that it expects.

use crate::{Result, ensure};

/// The manual's limit on the number of arrivals, and on the number of pending bytes.
const LIMIT: i64 = (1 << 20) - 1;

pub struct Mbarrier {
    arrivals: i64,
    pending_arrivals: i64,
    /// Bytes may land before they are expected, so this can be negative.
    pending_bytes: i64,
    phase: u64,
}

impl Mbarrier {
    pub fn new(arrivals: u32) -> Result<Self> {
        let arrivals = i64::from(arrivals);
        ensure!((1..=LIMIT).contains(&arrivals), "an mbarrier cannot expect {arrivals} arrivals");
        Ok(Self { arrivals, pending_arrivals: arrivals, pending_bytes: 0, phase: 0 })
    }

    pub fn arrive(&mut self, count: u32) -> Result<()> {
        self.change(-i64::from(count), 0)
    }

    pub fn expect_bytes(&mut self, bytes: u32) -> Result<()> {
        self.change(0, bytes.into())
    }

    pub fn complete_bytes(&mut self, bytes: usize) -> Result<()> {
        self.change(0, -(bytes as i64))
    }

    /// Whether the phase with this parity has ended. A parity tells only the current phase from the one
    /// before it.
    pub fn has_ended(&self, parity: u64) -> bool {
        (self.phase ^ parity) & 1 == 1
    }

    fn change(&mut self, arrivals: i64, bytes: i64) -> Result<()> {
        self.pending_arrivals += arrivals;
        self.pending_bytes += bytes;
        ensure!(self.pending_arrivals >= 0, "an mbarrier got more than its {} arrivals", self.arrivals);
        ensure!(self.pending_bytes.abs() <= LIMIT, "an mbarrier cannot count {} bytes", self.pending_bytes);
        if self.pending_arrivals == 0 && self.pending_bytes == 0 {
            (self.pending_arrivals, self.phase) = (self.arrivals, self.phase + 1);
        }
        Ok(())
    }
}
