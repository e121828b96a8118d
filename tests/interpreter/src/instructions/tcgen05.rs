//! The instructions of sm_100 that manage tensor memory, copy into it and load from it.
//!
//! One thread's copies, multiplies and commits finish in the order that it started them. With
//! `.cta_group::2`, they work on both blocks of a pair, whose ranks differ in the last bit.

use super::{as_a_warp, in_each_lane};
use crate::decoder::{Decoder, Space};
use crate::machine::in_block;
use crate::matrix_descriptor::MatrixDescriptor;
use crate::tensor_memory::split;
use crate::warp::{Action, Flow, LANES, each};
use crate::{Result, ensure};

/// Returns the ranks of the blocks that an instruction of block `rank` works on: that block alone, or its
/// pair.
pub fn blocks_of(rank: usize, cta_group: usize) -> std::ops::Range<usize> {
    rank / cta_group * cta_group..(rank / cta_group + 1) * cta_group
}

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    let cta_group = decoder.count("cta_group::").unwrap_or(1);
    decoder.ignore(&["b32", "b64"]);
    let Some(operation) = decoder.take(Some) else { return decoder.unknown() };
    match operation {
        "alloc" => allocate(decoder, cta_group),
        "dealloc" => {
            let operands = decoder.registers(0)?;
            as_a_warp(decoder, move |context| {
                let [first, count] = operands.map(|own| context.word(own, 0) as usize);
                context.machine.blocks[context.warp.rank]
                    .tensor_memory
                    .free(first, count)
                    .map(|()| Flow::Next)
            })
        }
        "relinquish_alloc_permit" => as_a_warp(decoder, |context| {
            context.machine.blocks[context.warp.rank].tensor_memory.has_relinquished = true;
            Ok(Flow::Next)
        }),
        "cp" if decoder.has("32x128b") && decoder.has("warpx4") => copy(decoder, cta_group),
        "commit" if decoder.has("mbarrier::arrive::one") => commit(decoder),
        "ld" => load(decoder),
        "wait::ld" => as_a_warp(decoder, |_| Ok(Flow::Next)),
        "fence::before_thread_sync" | "fence::after_thread_sync" => super::without_effect(decoder),
        _ => decoder.unknown(),
    }
}

/// Decodes `tcgen05.alloc`. In a pair, one warp of each block runs it, and neither goes on before both blocks
/// have their columns.
fn allocate(decoder: &mut Decoder, cta_group: usize) -> Result<Action> {
    let space = decoder.space();
    let (target, count) = (decoder.address(0, space)?, decoder.register(1)?);
    as_a_warp(decoder, move |context| {
        let (target, count, rank) =
            (context.address(target, 0)?, context.word(count, 0) as usize, context.warp.rank);
        let machine = &mut *context.machine;
        if !machine.blocks[rank].tensor_memory.awaits_peer {
            let Some(first) = machine.blocks[rank].tensor_memory.allocate(count)? else {
                return Ok(Flow::Wait);
            };
            machine.write(target, 4, 4)?.copy_from_slice(&(first as u32).to_le_bytes());
            machine.arrivals += 1;
        }
        let made =
            |rank: usize| machine.blocks.get(rank).map_or(0, |block| block.tensor_memory.allocations_made);
        let awaits_peer = blocks_of(rank, cta_group).any(|peer| made(peer) < made(rank));
        machine.blocks[rank].tensor_memory.awaits_peer = awaits_peer;
        Ok(if awaits_peer { Flow::Wait } else { Flow::Next })
    })
}

/// Decodes `tcgen05.cp`, by which block scales reach tensor memory. It copies 32 rows of 16 bytes from shared
/// memory into four columns, and repeats them in each quarter of tensor memory's 128 lanes.
fn copy(decoder: &mut Decoder, cta_group: usize) -> Result<Action> {
    let (target, source) = (decoder.address(0, Space::Generic)?, decoder.register(1)?);
    in_each_lane(move |context, lane| {
        let (first_lane, column) = split(context.address(target, lane)? as u32);
        let (source, blocks) =
            (MatrixDescriptor::new(context.get(source, lane))?, blocks_of(context.warp.rank, cta_group));
        let work = context.work(move |machine| {
            for (rank, row) in blocks.flat_map(|rank| (0..LANES).map(move |row| (rank, row))) {
                let bytes = machine.read(source.along_k(rank, row, 0), 16, 16)?.as_chunks().0;
                let words = [0, 1, 2, 3].map(|index| u32::from_le_bytes(bytes[index]));
                for lane in (first_lane + row..).step_by(LANES).take(4) {
                    machine.block(rank)?.tensor_memory.cells(lane, column, 4)?.copy_from_slice(&words);
                }
            }
            Ok(())
        });
        context.machine.start(Some(context.thread(lane)), work);
        Ok(())
    })
}

/// Decodes `tcgen05.commit`, which arrives at an mbarrier once this thread's earlier copies and multiplies
/// are done.
fn commit(decoder: &mut Decoder) -> Result<Action> {
    let space = decoder.space();
    let barrier = decoder.address(0, space)?;
    let mask = decoder.has("multicast::cluster").then(|| decoder.register(1)).transpose()?;
    in_each_lane(move |context, lane| {
        let (barrier, mask) =
            (context.address(barrier, lane)?, mask.map(|mask| context.word(mask, lane) & 0xFFFF));
        let work = context.work(move |machine| match mask {
            None => machine.mbarrier(barrier)?.arrive(1),
            Some(mask) => {
                each(mask).try_for_each(|rank| machine.mbarrier(in_block(barrier, rank))?.arrive(1))
            }
        });
        context.machine.start(Some(context.thread(lane)), work);
        Ok(())
    })
}

/// Decodes `tcgen05.ld`. The registers are filled at once, because CUTLASS reads them without a
/// `tcgen05.wait::ld`.
fn load(decoder: &mut Decoder) -> Result<Action> {
    // Maps a thread and the index of its register to a lane and a column of tensor memory, as in CUTLASS's
    // `Copy_Traits`.
    let place: fn(usize, usize) -> (usize, usize) = match decoder.one_of(&["32x32b", "16x256b"]) {
        Some("32x32b") => |thread, index| (thread, index),
        Some(_) => {
            |thread, index| (thread / 4 + index % 4 / 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2)
        }
        None => return decoder.unknown(),
    };
    let (results, source, _) = (decoder.list(0)?, decoder.address(1, Space::Generic)?, decoder.count("x"));
    as_a_warp(decoder, move |context| {
        let (first_lane, first_column) = split(context.address(source, 0)? as u32);
        let (memory, quarter) =
            (&mut context.machine.blocks[context.warp.rank].tensor_memory, context.warp.index % 4);
        for (index, &result) in results.iter().enumerate() {
            for (thread, value) in context.warp.registers[result].iter_mut().enumerate() {
                let (lane, column) = place(thread, index);
                let (lane, column) = (first_lane + lane, first_column + column);
                ensure!(lane / LANES == quarter, "this warp may not read lane {lane} of tensor memory");
                *value = memory.cells(lane, column, 1)?[0].into();
            }
        }
        Ok(Flow::Next)
    })
}
