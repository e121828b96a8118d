//! The GPUs that the stand-in for CUDA offers. Some run kernels in the interpreter, and others imitate a
//! fault.

use std::cell::Cell;

use prime_kernels::backend::{Backend, Gpu};
use prime_kernels::registry::GpuPath;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behavior {
    /// The interpreter runs each kernel.
    Runs,
    /// Like `Runs`, for a test that breaks a kernel, and so makes this card fail its first run for good.
    RunsPlantedFault,
    /// Launches are only recorded, and every result reads as zero. The variants below run no kernels either,
    /// and each adds one fault.
    Records,
    RefusesTensorMaps,
    /// The results of CUTLASS's tile of 128 rows differ in their low bits from those of its other tiles.
    ChangesLastBit,
    /// On decoded NVFP4 weights, CUTLASS's BF16 kernel rounds its sums differently from the portable kernel.
    RoundsBf16Differently,
    /// CUTLASS's kernel touches a bad address.
    LosesContext,
    /// Memory reads back as it was written, so a quantizer leaves no codes.
    LeavesNoCodes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card {
    pub major: u32,
    pub multiprocessors: u32,
    pub behavior: Behavior,
}

const fn card(major: u32, multiprocessors: u32, behavior: Behavior) -> Card {
    Card { major, multiprocessors, behavior }
}

/// These four cards have so few SMs that a thread block takes several tiles even of a small problem. An odd
/// count also tests a GPU that cannot be filled with pairs of blocks.
pub const SM90: Card = card(9, 4, Behavior::Runs);
pub const SM100: Card = card(10, 6, Behavior::Runs);
pub const SM110: Card = card(11, 5, Behavior::Runs);
pub const SM120: Card = card(12, 3, Behavior::Runs);

/// The first run's verdict lasts as long as the process, so each test of it has cards of its own.
pub const CARDS: [Card; 19] = [
    SM90,
    SM100,
    SM110,
    SM120,
    card(10, 4, Behavior::RunsPlantedFault),
    card(12, 4, Behavior::RunsPlantedFault),
    card(11, 4, Behavior::RunsPlantedFault),
    card(10, 2, Behavior::RunsPlantedFault),
    card(12, 2, Behavior::RunsPlantedFault),
    card(11, 14, Behavior::Records),
    card(11, 20, Behavior::Records),
    card(10, 35, Behavior::Records),
    card(10, 148, Behavior::Records),
    card(10, 160, Behavior::Records),
    card(10, 18, Behavior::RefusesTensorMaps),
    card(10, 18, Behavior::ChangesLastBit),
    card(10, 18, Behavior::RoundsBf16Differently),
    card(10, 18, Behavior::LosesContext),
    card(10, 18, Behavior::LeavesNoCodes),
];

thread_local! {
    /// The current card's ordinal plus one, or zero.
    pub static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

impl Card {
    pub fn current() -> Self {
        CARDS[CONTEXT.get() - 1]
    }

    pub fn ordinal(self) -> usize {
        CARDS.iter().position(|&card| card == self).unwrap()
    }

    pub fn runs_kernels(self) -> bool {
        matches!(self.behavior, Behavior::Runs | Behavior::RunsPlantedFault)
    }

    /// Returns the target of the PTX that this card runs, and the back end that goes with it.
    pub fn target(self) -> (&'static str, GpuPath) {
        match self.major {
            9 => ("sm_90a", GpuPath::Sm90),
            10 => ("sm_100f", GpuPath::Sm100),
            11 => ("sm_110a", GpuPath::Sm110),
            _ => ("sm_120f", GpuPath::Sm120),
        }
    }

    /// The shared memory of one SM. One thread block may take all of it, counting the part that the driver
    /// reserves.
    pub fn shared_bytes(self) -> usize {
        if self.major == 12 { 100 << 10 } else { 228 << 10 }
    }

    pub fn backend(self) -> Backend {
        self.backend_on(self.target().1)
    }

    pub fn backend_on(self, path: GpuPath) -> Backend {
        Backend::Gpu(Gpu::get(self.ordinal()).unwrap(), path)
    }
}
