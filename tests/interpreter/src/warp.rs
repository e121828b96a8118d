//! Runs one warp. Its lanes go in step until a branch parts them, and join again when they reach the same
//! step.

use crate::decoder::{Address, Space};
use crate::kernel::Kernel;
use crate::machine::{Machine, SHARED, Work, split_shared};
use crate::symbols::Register;
use crate::{Result, ensure};

pub const LANES: usize = 32;

/// One register's value in each lane.
pub type Values = [u64; LANES];

/// What an instruction does.
pub type Action = Box<dyn Fn(&mut Context) -> Result<Flow> + Send + Sync>;

/// What the lanes that ran an instruction do next.
pub enum Flow {
    Next,
    Jump(usize),
    Exit,
    /// The lanes cannot go on yet, and try the instruction again later.
    Wait,
    /// The lanes polled an mbarrier, and its phase had not ended.
    FailedPoll,
    /// The lanes wait until every lane of this mask is at a `bar.warp.sync`, which need not be the same one.
    SyncWarp(u32),
}

/// A poll that fails again within this many steps is taken for a spin loop. The lanes then wait, and the poll
/// no longer counts as progress.
const SPIN_STEPS: usize = 16;

/// Lanes that are at the same step.
#[derive(Clone, Copy)]
pub struct Strand {
    pub step: usize,
    pub lanes: u32,
    is_syncing: bool,
    /// The step of the last poll that failed, and the number of steps that have run since.
    failed_poll: Option<(usize, usize)>,
}

pub struct Warp {
    pub state: State,
    /// Empty once every lane has exited.
    pub strands: Vec<Strand>,
}

/// What instructions see of their warp.
#[derive(Default)]
pub struct State {
    pub registers: Vec<Values>,
    /// The rank of the warp's block in the cluster.
    pub rank: usize,
    /// The warp's index within its block.
    pub index: usize,
    /// The index of lane 0 among all the threads of the cluster.
    pub first_thread: usize,
    /// The lanes that have not exited.
    pub live: u32,
    /// While the warp waits at one of its block's barriers, the generation in which it arrived. The next
    /// field is the same for the cluster's barrier.
    pub at_barrier: Option<usize>,
    pub at_cluster_barrier: Option<usize>,
}

/// What an instruction works on.
pub struct Context<'a> {
    pub machine: &'a mut Machine,
    pub warp: &'a mut State,
    /// The mask of the lanes that run the instruction.
    pub lanes: u32,
    pub step: usize,
}

/// The positions of the set bits.
pub fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

impl State {
    /// The lanes in which a predicate has the given value.
    pub fn lanes_where(&self, (register, value): (Register, bool)) -> u32 {
        let set = self.registers[register].iter().rev().fold(0, |mask, own| mask << 1 | *own as u32 & 1);
        if value { set } else { !set }
    }
}

impl Context<'_> {
    pub fn get(&self, register: Register, lane: usize) -> u64 {
        self.warp.registers[register][lane]
    }

    pub fn word(&self, register: Register, lane: usize) -> u32 {
        self.get(register, lane) as u32
    }

    pub fn set(&mut self, register: Register, lane: usize, value: u64) {
        self.warp.registers[register][lane] = value;
    }

    /// Sets a register in each lane that runs the instruction.
    pub fn set_each(&mut self, register: Register, value: impl Fn(usize) -> u64) {
        each(self.lanes).for_each(|lane| self.set(register, lane, value(lane)));
    }

    pub fn first_lane(&self) -> usize {
        self.lanes.trailing_zeros() as usize
    }

    pub fn thread(&self, lane: usize) -> usize {
        self.warp.first_thread + lane
    }

    /// Whether every lane of `mask` that has not exited runs this instruction.
    pub fn has_all(&self, mask: u32) -> bool {
        mask & self.warp.live & !self.lanes == 0
    }

    /// A lane's generic address.
    pub fn address(&self, Address { space, base, offset }: Address, lane: usize) -> Result<u64> {
        let address = self.get(base, lane).wrapping_add(offset);
        if space == Space::Generic {
            return Ok(address);
        }
        let is_own = split_shared(address).0 == self.warp.rank;
        ensure!(
            is_own || space == Space::Cluster,
            "{:#x} is not in this block's shared memory",
            address as u32
        );
        Ok(SHARED | u64::from(address as u32))
    }

    pub fn work(&self, finish: impl FnOnce(&mut Machine) -> Result<()> + 'static) -> Work {
        Work { step: self.step, finish: Box::new(finish) }
    }
}

impl Warp {
    pub fn new(state: State) -> Self {
        Self {
            strands: vec![Strand { step: 0, lanes: state.live, is_syncing: false, failed_poll: None }],
            state,
        }
    }

    /// Runs up to `limit` steps, and returns how many it ran. An error comes with its step.
    pub fn run(
        &mut self,
        kernel: &Kernel,
        machine: &mut Machine,
        limit: usize,
    ) -> std::result::Result<usize, (usize, String)> {
        let (mut count, mut waiting) = (0, 0);
        while count < limit {
            // The strand that is furthest behind goes first, so that it catches up with the others.
            let runnable = (0..self.strands.len()).filter(|&index| self.strands[index].lanes & waiting == 0);
            let Some(index) = runnable.min_by_key(|&index| self.strands[index].step) else { break };
            let mut strand = self.strands.swap_remove(index);
            let step =
                kernel.steps.get(strand.step).ok_or_else(|| (0, "a thread ran past the end".into()))?;
            let lanes = step.guard.map_or(strand.lanes, |guard| strand.lanes & self.state.lanes_where(guard));
            let flow = match lanes {
                0 => Flow::Next,
                _ => (step.action)(&mut Context { machine, warp: &mut self.state, lanes, step: strand.step })
                    .map_err(|error| (strand.step, error))?,
            };
            let is_spinning = |(step, since)| step == strand.step && since < SPIN_STEPS;
            let waits = match flow {
                Flow::Wait => true,
                Flow::FailedPoll if strand.failed_poll.is_some_and(is_spinning) => true,
                Flow::FailedPoll => {
                    strand.failed_poll = Some((strand.step, 0));
                    false
                }
                Flow::SyncWarp(mask) => {
                    strand.is_syncing = !self.release(mask & !lanes);
                    waiting &= !mask;
                    strand.is_syncing
                }
                Flow::Jump(target) => {
                    self.join(Strand { step: target, lanes, ..strand }, &mut waiting);
                    strand.lanes &= !lanes;
                    false
                }
                Flow::Exit => {
                    self.state.live &= !lanes;
                    strand.lanes &= !lanes;
                    false
                }
                Flow::Next => false,
            };
            if waits {
                waiting |= strand.lanes;
                self.strands.push(strand);
            } else {
                count += 1;
                self.join(Strand { step: strand.step + 1, ..strand }, &mut waiting);
            }
        }
        Ok(count)
    }

    /// Puts back a strand that has run a step. If another strand is already at the new step, the two merge,
    /// and the other's lanes stop waiting and try that step again.
    fn join(&mut self, mut strand: Strand, waiting: &mut u32) {
        if strand.lanes == 0 {
            return;
        }
        strand.failed_poll = strand.failed_poll.map(|(step, since)| (step, since + 1));
        if let Some(index) = self.strands.iter().position(|other| other.step == strand.step) {
            strand.lanes |= self.strands.swap_remove(index).lanes;
            *waiting &= !strand.lanes;
        }
        self.strands.push(strand);
    }

    /// Lets `others` go past their `bar.warp.sync`, if all of them that are live have reached one. Returns
    /// whether they had.
    fn release(&mut self, others: u32) -> bool {
        let syncing = self.strands.iter().filter(|own| own.is_syncing).fold(0, |all, own| all | own.lanes);
        if others & self.state.live & !syncing != 0 {
            return false;
        }
        while let Some(index) = self.strands.iter().position(|own| own.is_syncing && own.lanes & others != 0)
        {
            let strand = self.strands.swap_remove(index);
            self.join(Strand { step: strand.step + 1, is_syncing: false, ..strand }, &mut 0);
        }
        true
    }
}
