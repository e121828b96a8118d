//! Runs a grid, one cluster after another. Clusters start in order, as on a GPU, so a block may wait for an
//! earlier one.
//!
//! A seed decides the pace of each warp, and when work in flight finishes. Code that relies on either gives a
//! wrong result for some seed.

use fastrand::Rng;

use crate::kernel::Kernel;
use crate::machine::{Block, CopyKind, LOCAL, Machine, POISON, shared_address};
use crate::symbols::Initial;
use crate::warp::{LANES, State, Values, Warp};
use crate::{Result, ensure};

/// A cluster that runs more steps than this is taken to loop for ever.
const MOST_STEPS: usize = 1 << 28;

pub struct Launch {
    /// This and `cluster` count thread blocks.
    pub grid: [u32; 3],
    pub cluster: [u32; 3],
    /// The extents of one block, in threads.
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    /// The bytes of the kernel's arguments, laid out as [`Kernel::parameters`] says.
    pub parameters: Vec<u8>,
    pub seed: u64,
    /// A model of `rcp.approx`, whose error the manual only bounds. With `None`, the reciprocal is correctly
    /// rounded.
    pub reciprocal: Option<fn(f32) -> f32>,
}

fn volume(extents: [u32; 3]) -> usize {
    extents.iter().product::<u32>() as usize
}

/// The coordinates of the `index`th point of a box, where x runs fastest.
fn point(index: usize, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index as u32 % x, index as u32 / x % y, index as u32 / x / y]
}

impl Kernel {
    /// All the shared memory of one block, with the part that the driver keeps.
    pub fn shared_bytes(&self, launch: &Launch) -> usize {
        self.storage.dynamic_shared_offset() + launch.dynamic_shared_bytes
    }

    /// Runs the kernel until every thread has exited. The kernel may touch this thread's
    /// [`crate::Allocation`]s.
    pub fn run(&self, launch: &Launch) -> Result<()> {
        let clusters = [0, 1, 2].map(|axis| launch.grid[axis] / launch.cluster[axis]);
        let first_block = |index| [0, 1, 2].map(|axis| point(index, clusters)[axis] * launch.cluster[axis]);
        let machine = Machine {
            parameters: launch.parameters.clone(),
            constants: self.storage.constants.clone(),
            unstarted: (0..volume(clusters)).rev().map(first_block).collect(),
            reciprocal: launch.reciprocal,
            ..Machine::default()
        };
        let mut run =
            Run { kernel: self, launch, machine, warps: Vec::new(), random: Rng::with_seed(launch.seed) };
        while let Some(first_block) = run.machine.unstarted.pop() {
            run.start_cluster(first_block).and_then(|()| run.finish_cluster()).map_err(|error| {
                format!("{}, in the cluster at {first_block:?} with seed {}: {error}", self.name, launch.seed)
            })?;
        }
        Ok(())
    }
}

struct Run<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    machine: Machine,
    warps: Vec<Warp>,
    random: Rng,
}

impl Run<'_> {
    fn start_cluster(&mut self, first_block: [u32; 3]) -> Result<()> {
        let (storage, blocks, threads) =
            (&self.kernel.storage, volume(self.launch.cluster), volume(self.launch.block));
        let (warps, shared_bytes) = (threads.div_ceil(LANES), self.kernel.shared_bytes(self.launch));
        let block = || Block { shared: vec![POISON; shared_bytes], live_warps: warps, ..Block::default() };
        self.machine.blocks = std::iter::repeat_with(block).take(blocks).collect();
        self.machine.cluster_barrier = Default::default();
        self.machine.groups = std::iter::repeat_with(Default::default).take(blocks * threads).collect();
        self.machine.local = vec![POISON; blocks * threads * self.local_pitch()];
        // As on a GPU, registers are not cleared: each starts with whatever the last cluster left in it.
        let mut files: Vec<Vec<Values>> = self.warps.drain(..).map(|warp| warp.state.registers).collect();
        for (rank, index) in (0..blocks).flat_map(|rank| (0..warps).map(move |index| (rank, index))) {
            let mut state = State {
                registers: files.pop().unwrap_or_else(|| vec![[0; LANES]; storage.registers]),
                rank,
                index,
                first_thread: rank * threads + index * LANES,
                live: u32::MAX >> ((index + 1) * LANES).saturating_sub(threads),
                ..State::default()
            };
            for (register, initial) in &storage.initial {
                for lane in 0..LANES {
                    state.registers[*register][lane] = match initial {
                        Initial::Number(value) => *value,
                        Initial::Special(name) => self.special(name, first_block, &state, lane)?.into(),
                        Initial::Shared(offset) => shared_address(rank, *offset) & 0xFFFF_FFFF,
                        Initial::DynamicShared => {
                            shared_address(rank, storage.dynamic_shared_offset()) & 0xFFFF_FFFF
                        }
                        Initial::Local(offset) => {
                            LOCAL + ((state.first_thread + lane) * self.local_pitch() + offset) as u64
                        }
                    };
                }
            }
            self.warps.push(Warp::new(state));
        }
        Ok(())
    }

    fn local_pitch(&self) -> usize {
        self.kernel.storage.local_bytes.next_multiple_of(128)
    }

    fn special(&self, name: &str, first_block: [u32; 3], warp: &State, lane: usize) -> Result<u32> {
        let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
        let (axis, Launch { grid, cluster, block, .. }) = ("xyz".find(axis).unwrap_or(0), self.launch);
        let in_cluster = point(warp.rank, *cluster)[axis];
        Ok(match name {
            "%tid" => point(warp.index * LANES + lane, *block)[axis],
            "%ntid" => block[axis],
            "%ctaid" => first_block[axis] + in_cluster,
            "%nctaid" => grid[axis],
            "%clusterid" => first_block[axis] / cluster[axis],
            "%nclusterid" => grid[axis] / cluster[axis],
            "%cluster_ctaid" => in_cluster,
            "%cluster_nctaid" => cluster[axis],
            "%cluster_ctarank" => warp.rank as u32,
            "%cluster_nctarank" => volume(*cluster) as u32,
            "%laneid" => lane as u32,
            "%lanemask_lt" => (1 << lane) - 1,
            "WARP_SZ" => LANES as u32,
            _ => return Err(format!("the interpreter does not know the register {name}")),
        })
    }

    fn finish_cluster(&mut self) -> Result<()> {
        // Pairs each warp with its pace, which is the most steps that it takes in one turn.
        let mut turns: Vec<_> =
            (0..self.warps.len()).map(|warp| (warp, 1 << self.random.u32(4..12))).collect();
        // The chance, in sixteenths, that some asynchronous work finishes after a round of turns in which a
        // warp made progress. At 0, work finishes only when every warp is stuck.
        let haste = [0, 0, 1, 16][self.random.usize(..4)];
        let mut steps = 0;
        while !turns.is_empty() {
            let (before, arrivals) = (steps, self.machine.arrivals);
            self.random.shuffle(&mut turns);
            for &(warp, pace) in &turns {
                let limit = self.random.usize(1..=pace);
                steps += self.take_turn(warp, limit)?;
            }
            turns.retain(|&(warp, _)| !self.warps[warp].strands.is_empty());
            let is_stuck = steps == before && self.machine.arrivals == arrivals;
            if !self.machine.queues.is_empty() && (is_stuck || self.random.u32(..16) < haste) {
                let queue = self.random.usize(..self.machine.queues.len());
                self.machine.finish_first_of(queue).map_err(|error| self.in_work(error))?;
            } else if is_stuck {
                return Err(format!("deadlock.{}", self.positions()));
            }
            ensure!(steps < MOST_STEPS, "it has not ended after {steps} steps.{}", self.positions());
        }
        // Every block has exited, so any work that is still in flight fails when it touches a block's memory.
        // Finishing the work reports that error.
        while !self.machine.queues.is_empty() {
            self.machine.finish_first_of(0).map_err(|error| self.in_work(error))?;
        }
        Ok(())
    }

    fn take_turn(&mut self, warp: usize, limit: usize) -> Result<usize> {
        let outcome = self.warps[warp].run(self.kernel, &mut self.machine, limit);
        let State { rank, index, live, .. } = self.warps[warp].state;
        let steps = outcome.map_err(|(step, error)| match self.machine.finishing {
            Some(_) => self.in_work(error),
            None => format!("in warp {index} of block {rank}, at {}: {error}", self.kernel.locate(step)),
        })?;
        if live == 0 {
            if self.machine.blocks[rank].live_warps == 1 {
                self.end_block(rank)?;
            }
            self.machine.blocks[rank].live_warps -= 1;
        }
        Ok(steps)
    }

    fn end_block(&mut self, rank: usize) -> Result<()> {
        // CUTLASS's epilogue on sm_100 exits without waiting for its last TMA stores, so they are finished
        // here.
        let threads = volume(self.launch.block);
        for thread in rank * threads..(rank + 1) * threads {
            self.machine
                .finish_copies(thread, CopyKind::Bulk, usize::MAX)
                .map_err(|error| self.in_work(error))?;
        }
        ensure!(self.machine.blocks[rank].tensor_memory.is_free(), "block {rank} exits with tensor memory");
        Ok(())
    }

    fn in_work(&self, error: String) -> String {
        format!(
            "in the work that {} started: {error}",
            self.kernel.locate(self.machine.finishing.unwrap_or(0))
        )
    }

    fn positions(&self) -> String {
        let mut text = String::new();
        for Warp { state: State { rank, index, .. }, strands } in &self.warps {
            for strand in strands {
                let (lanes, place) = (strand.lanes, self.kernel.locate(strand.step));
                text += &format!("\n  Lanes {lanes:#010x} of warp {index} of block {rank} are at {place}.");
            }
        }
        text
    }
}
