//! The state of the cluster that is running, outside its registers: its memories, and its work in flight.

use std::collections::{BTreeMap, VecDeque};

use crate::global::Global;
use crate::mbarrier::Mbarrier;
use crate::tensor_memory::TensorMemory;
use crate::{Result, ensure};

/// The top four bits of a generic address say which memory it points into. They are clear for global memory.
const WINDOW: u64 = 0xF << 60;
/// Marks shared memory. The low 32 bits are then an address in `shared::cluster`.
pub const SHARED: u64 = 1 << 60;
pub const LOCAL: u64 = 2 << 60;
pub const PARAMETERS: u64 = 3 << 60;
pub const CONSTANTS: u64 = 4 << 60;

/// A shared address has its block's rank from this bit on. CUTLASS's `Sm100MmaPeerBitMask` relies on that.
const RANK_SHIFT: u32 = 24;
/// The driver reserves this many bytes at the start of each block's shared memory.
pub const RESERVED_SHARED_BYTES: usize = 1024;
/// The byte that fills memory that may not be read yet. It is NaN in most formats.
pub const POISON: u8 = 0xFF;

pub fn shared_address(rank: usize, offset: usize) -> u64 {
    SHARED | (rank << RANK_SHIFT | offset) as u64
}

/// The rank and the offset of a shared address.
pub fn split_shared(address: u64) -> (usize, usize) {
    (address as u32 as usize >> RANK_SHIFT, address as usize & ((1 << RANK_SHIFT) - 1))
}

/// Returns the shared address that has the same offset as `address`, in block `rank`.
pub fn in_block(address: u64, rank: usize) -> u64 {
    shared_address(rank, split_shared(address).1)
}

/// What an asynchronous instruction has left to do.
pub struct Work {
    /// The index of the instruction that started the work, for an error message.
    pub step: usize,
    pub finish: Finish,
}

type Finish = Box<dyn FnOnce(&mut Machine) -> Result<()>>;

/// One thread's copies of one kind, which it commits in groups. A copy runs only when something waits for it.
#[derive(Default)]
pub struct Groups {
    pub unfinished: VecDeque<Work>,
    finished: usize,
    /// How many copies had been started at each commit.
    commits: Vec<usize>,
}

impl Groups {
    pub fn started(&self) -> usize {
        self.finished + self.unfinished.len()
    }

    pub fn commit(&mut self) {
        self.commits.push(self.started());
    }

    /// How many copies come before the latest `groups` groups.
    pub fn before_latest(&self, groups: usize) -> usize {
        self.commits.iter().rev().nth(groups).copied().unwrap_or(0)
    }
}

/// `cp.async` and `cp.async.bulk` have separate groups.
#[derive(Clone, Copy)]
pub enum CopyKind {
    Plain,
    Bulk,
}

/// A barrier that whole warps arrive at.
#[derive(Clone, Copy, Default)]
pub struct Barrier {
    pub warps: usize,
    /// The number of times that the barrier has released its warps.
    pub generation: usize,
    /// For `bar.red`, the numbers of threads that have arrived with a false predicate and with a true one.
    /// `last_votes` has the totals of the previous generation.
    pub votes: [u32; 2],
    pub last_votes: [u32; 2],
}

impl Barrier {
    pub fn open_at(&mut self, warps: usize) {
        if self.warps >= warps {
            *self = Self { generation: self.generation + 1, last_votes: self.votes, ..Self::default() };
        }
    }
}

#[derive(Default)]
pub struct Block {
    pub shared: Vec<u8>,
    /// The block's mbarriers, by their offsets in `shared`.
    pub mbarriers: BTreeMap<usize, Mbarrier>,
    pub barriers: [Barrier; 16],
    pub tensor_memory: TensorMemory,
    pub live_warps: usize,
}

#[derive(Default)]
pub struct Machine {
    pub global: Global,
    pub parameters: Vec<u8>,
    pub constants: Vec<u8>,
    /// The local memory of every thread, one after another.
    pub local: Vec<u8>,
    pub blocks: Vec<Block>,
    pub cluster_barrier: Barrier,
    /// Counts arrivals at a block's barrier and allocations of tensor memory. The warp may then have to wait,
    /// and so finish no step, but the check for deadlock must still count this as progress.
    pub arrivals: usize,
    /// Each thread's groups of copies, one entry for each [`CopyKind`].
    pub groups: Vec<[Groups; 2]>,
    /// Asynchronous work that finishes whether or not anything waits for it: in order within a queue, and in
    /// any order between queues.
    pub queues: Vec<Queue>,
    /// The first block of each cluster that has not started. The last entry starts next.
    pub unstarted: Vec<[u32; 3]>,
    /// The step whose work is being finished, for an error.
    pub finishing: Option<usize>,
    pub reciprocal: Option<fn(f32) -> f32>,
}

pub struct Queue {
    /// The thread whose later work joins this queue, if any does.
    thread: Option<usize>,
    work: VecDeque<Work>,
}

impl Machine {
    pub fn read(&mut self, address: u64, count: usize, alignment: usize) -> Result<&[u8]> {
        self.bytes(address, count, alignment).map(|bytes| &*bytes)
    }

    pub fn write(&mut self, address: u64, count: usize, alignment: usize) -> Result<&mut [u8]> {
        ensure!(!matches!(address & WINDOW, PARAMETERS | CONSTANTS), "{address:#x} may only be read");
        self.bytes(address, count, alignment)
    }

    fn bytes(&mut self, address: u64, count: usize, alignment: usize) -> Result<&mut [u8]> {
        ensure!(address & (alignment as u64 - 1) == 0, "{address:#x} is not aligned to {alignment} bytes");
        let offset = (address & !WINDOW) as usize;
        let (name, memory, offset) = match address & WINDOW {
            SHARED => {
                let (rank, offset) = split_shared(address);
                ensure!(offset >= RESERVED_SHARED_BYTES, "{offset} is in the driver's part of shared memory");
                ("shared", &mut self.block(rank)?.shared, offset)
            }
            LOCAL => ("local", &mut self.local, offset),
            PARAMETERS => ("parameter", &mut self.parameters, offset),
            CONSTANTS => ("constant", &mut self.constants, offset),
            _ => return self.global.bytes(address as usize, count),
        };
        let size = memory.len();
        let error =
            || format!("{count} bytes at {offset} are out of bounds in {size} bytes of {name} memory");
        memory.get_mut(offset..offset + count).ok_or_else(error)
    }

    pub fn block(&mut self, rank: usize) -> Result<&mut Block> {
        let block = self.blocks.get_mut(rank).ok_or_else(|| format!("the cluster has no block {rank}"))?;
        ensure!(block.live_warps > 0, "block {rank} of the cluster has exited");
        Ok(block)
    }

    pub fn mbarrier(&mut self, address: u64) -> Result<&mut Mbarrier> {
        let (rank, offset) = split_shared(address);
        let found = self.block(rank)?.mbarriers.get_mut(&offset);
        found.ok_or_else(|| format!("no mbarrier has been initialized at {offset} in block {rank}"))
    }

    /// Starts asynchronous work. Work with the same `Some(thread)` finishes in order, and work with `None` in
    /// any order.
    pub fn start(&mut self, thread: Option<usize>, work: Work) {
        match self.queues.iter_mut().find(|queue| thread.is_some() && queue.thread == thread) {
            Some(queue) => queue.work.push_back(work),
            None => self.queues.push(Queue { thread, work: [work].into() }),
        }
    }

    pub fn finish_first_of(&mut self, queue: usize) -> Result<()> {
        let work = self.queues[queue].work.pop_front().expect("an empty queue is removed");
        if self.queues[queue].work.is_empty() {
            self.queues.swap_remove(queue);
        }
        self.finish(work)
    }

    /// Makes sure that a thread's first `count` copies are done.
    pub fn finish_copies(&mut self, thread: usize, kind: CopyKind, count: usize) -> Result<()> {
        loop {
            let groups = &mut self.groups[thread][kind as usize];
            if groups.finished >= count {
                return Ok(());
            }
            let Some(work) = groups.unfinished.pop_front() else { return Ok(()) };
            groups.finished += 1;
            self.finish(work)?;
        }
    }

    fn finish(&mut self, work: Work) -> Result<()> {
        let outer = self.finishing.replace(work.step);
        (work.finish)(self)?;
        self.finishing = outer;
        Ok(())
    }
}
