//! Turns a checked problem into a sequence of jobs, and allocates the temporary memory that passes results
//! from one job to the next. Nothing here depends on Python.
//!
//! Every unsafe method here has the contract of [`Queue::run`]: each address in its arguments must be that of
//! a dense, aligned tensor on the queue's device, with the size that the problem gives it.

mod first_run;
mod gemm;
mod layer;
mod pool;
mod quantize;
mod refresh;

pub use refresh::{Refill, Strided};

use crate::backend::Queue;
use crate::error::Result;
use crate::problem::{Address, Job, Layout, Operand};

/// What the lowering needs from its caller, which in the extension module is torch's allocator and Python's
/// GIL.
pub trait Host {
    /// A handle to an allocation. The memory stays allocated until the last clone of the handle is dropped.
    type Memory: Clone;

    /// Allocates memory on the queue's device. The handle may be dropped as soon as the last job that uses
    /// the memory is enqueued, so the host must reuse memory only in stream order.
    fn allocate(&self, bytes: usize) -> Result<(Self::Memory, Address)>;

    /// Runs `work`, which may block, and lets the caller's other threads run meanwhile.
    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T;
}

/// Runs problems on one queue. The other files of this module add its methods.
pub struct Lowering<H> {
    pub queue: Queue,
    pub host: H,
}

impl<H: Host> Lowering<H> {
    /// # Safety
    /// As for [`Queue::run`].
    pub unsafe fn run(&self, job: &Job) -> Result<()> {
        let queue = self.queue;
        // SAFETY: the caller vouches for the job.
        self.host.unlocked(|| unsafe { queue.run(job) })
    }

    fn scratch(&self) -> Scratch<'_, H> {
        Scratch { host: &self.host, held: Vec::new() }
    }
}

/// A set of temporary allocations, which are all freed when the set is dropped.
struct Scratch<'a, H: Host> {
    host: &'a H,
    held: Vec<H::Memory>,
}

impl<H: Host> Scratch<'_, H> {
    /// Allocates room for `count` values of type `T`. Returns null if `count` is zero.
    fn take<T>(&mut self, count: usize) -> Result<Address> {
        if count == 0 {
            return Ok(Address::default());
        }
        let (memory, address) = self.host.allocate(count * size_of::<T>())?;
        self.held.push(memory);
        Ok(address)
    }

    fn operand(&mut self, layout: Layout) -> Result<Operand> {
        Ok(Operand {
            data: self.take::<u8>(layout.rows.total() * layout.row_bytes())?,
            ..self.scales(layout)?
        })
    }

    /// Allocates only the scales of an operand. Its `data` is null.
    fn scales(&mut self, layout: Layout) -> Result<Operand> {
        Ok(Operand {
            block_scales: self.take::<u8>(layout.block_scale_bytes())?,
            global_scales: self.take::<f32>(layout.global_scale_count())?,
            ..Operand::default()
        })
    }
}
