//! Turns a checked problem into jobs, with the memory that lies between them. Nothing here knows of Python.
//!
//! Each unsafe method asks of its problem what [`Queue::run`] asks of a job.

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

/// What the lowering needs of its caller.
pub trait Host {
    /// It lasts until its last clone is dropped.
    type Memory: Clone;

    /// Memory on the queue's device. It may be dropped as soon as the last job that uses it is enqueued.
    fn allocate(&self, bytes: usize) -> Result<(Self::Memory, Address)>;

    /// Runs work that may block, and lets the caller's other threads go on meanwhile.
    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T;
}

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

/// Temporary memory, all of which is freed when this is dropped.
struct Scratch<'a, H: Host> {
    host: &'a H,
    held: Vec<H::Memory>,
}

impl<H: Host> Scratch<'_, H> {
    /// Room for `count` values. Null for none.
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

    /// An operand without its data.
    fn scales(&mut self, layout: Layout) -> Result<Operand> {
        Ok(Operand {
            block_scales: self.take::<u8>(layout.block_scale_bytes())?,
            global_scales: self.take::<f32>(layout.global_scale_count())?,
            ..Operand::default()
        })
    }
}
