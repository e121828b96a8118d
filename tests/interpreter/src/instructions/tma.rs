//! TMA: copies of a tensor's boxes to and from shared memory, and edits of a tensor map on the device.
//!
//! A load fills its target with `POISON` when it starts, so a late read of the old bytes gets NaN. A store
//! reads its source only when something waits for it, so a source that is overwritten too early shows in the
//! result.

use super::{as_a_warp, in_each_lane};
use crate::decoder::{Address, Decoder, Space};
use crate::machine::{CopyKind, Machine, POISON, in_block, split_shared};
use crate::symbols::Register;
use crate::tensor_map::{MAP_BYTES, TensorMap, swizzled};
use crate::warp::{Action, Context, Flow, each};
use crate::{Result, ensure};

const MAP_ALIGNMENT: usize = 64;
const BOX_ALIGNMENT: usize = 128;

/// The operand `[map, {coordinates}]`.
struct BoxOperand(Address, Vec<Register>);

impl BoxOperand {
    fn new(decoder: &mut Decoder, index: usize) -> Result<Self> {
        Ok(Self(decoder.address(index, Space::Generic)?, decoder.coordinates(index)?))
    }

    fn read(&self, context: &mut Context, lane: usize) -> Result<(TensorMap, Vec<i64>)> {
        let address = context.address(self.0, lane)?;
        let map = TensorMap::from_bytes(context.machine.read(address, MAP_BYTES, MAP_ALIGNMENT)?)?;
        Ok((map, self.1.iter().map(|&own| (context.word(own, lane) as i32).into()).collect()))
    }
}

/// Visits each 16 bytes of a box in shared memory, less any gap, with the offset that they would have with no
/// swizzle and no gaps.
fn for_each_chunk(
    machine: &mut Machine,
    map: &TensorMap,
    address: u64,
    mut visit: impl FnMut(usize, &mut [u8]),
) -> Result<()> {
    let bytes = machine.write(address, map.in_shared(map.box_bytes()), BOX_ALIGNMENT)?;
    let (first, size) = (split_shared(address).1, if map.has_gaps { 8 } else { 16 });
    for offset in (0..map.box_bytes()).step_by(size) {
        let place = swizzled(first + map.in_shared(offset), map.swizzle_bytes as usize) - first;
        visit(offset, &mut bytes[place..place + size]);
    }
    Ok(())
}

pub fn copy(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore(&["async", "bulk", "tile", "L2::cache_hint", "1d", "2d", "3d", "4d", "5d"]);
    match (decoder.space(), decoder.space()) {
        (Space::Generic, Space::Shared) if decoder.has("bulk_group") => store(decoder),
        (to, Space::Generic) if decoder.has("mbarrier::complete_tx::bytes") => load(decoder, to),
        _ => decoder.unknown(),
    }
}

fn load(decoder: &mut Decoder, space: Space) -> Result<Action> {
    let (target, source, barrier) =
        (decoder.address(0, space)?, BoxOperand::new(decoder, 1)?, decoder.address(2, space)?);
    let mask = decoder.has("multicast::cluster").then(|| decoder.register(3)).transpose()?;
    let is_paired = decoder.count("cta_group::") == Some(2);
    in_each_lane(move |context, lane| {
        let (target, barrier) = (context.address(target, lane)?, context.address(barrier, lane)?);
        let (map, corner) = source.read(context, lane)?;
        let [target_rank, barrier_rank] = [target, barrier].map(|address| split_shared(address).0);
        let is_near = target_rank >> u32::from(is_paired) == barrier_rank >> u32::from(is_paired);
        ensure!(is_near, "a load into block {target_rank} cannot signal block {barrier_rank}");
        for rank in each(mask.map_or(1 << target_rank, |mask| context.word(mask, lane) & 0xFFFF)) {
            // With `.cta_group::2`, the signal goes to the block of the receiving pair whose rank has the
            // same lowest bit as `barrier_rank`.
            let signalled = if is_paired { rank & !1 | barrier_rank & 1 } else { rank };
            let (target, barrier) = (in_block(target, rank), in_block(barrier, signalled));
            let (map, runs) = (map.clone(), map.runs(&corner)?);
            context.machine.write(target, map.in_shared(map.box_bytes()), BOX_ALIGNMENT)?.fill(POISON);
            let work = context.work(move |machine| {
                let mut dense = vec![0; map.box_bytes()];
                for (address, place) in runs {
                    dense[place.clone()].copy_from_slice(machine.read(address, place.len(), 1)?);
                }
                for_each_chunk(machine, &map, target, |offset, chunk| {
                    chunk.copy_from_slice(&dense[offset..][..chunk.len()])
                })?;
                // CUTLASS's `TmaTransactionBytes` shows that the gaps are not counted.
                machine.mbarrier(barrier)?.complete_bytes(dense.len())
            });
            context.machine.start(None, work);
        }
        Ok(())
    })
}

fn store(decoder: &mut Decoder) -> Result<Action> {
    let (target, source) = (BoxOperand::new(decoder, 0)?, decoder.address(1, Space::Shared)?);
    in_each_lane(move |context, lane| {
        let ((map, corner), source) = (target.read(context, lane)?, context.address(source, lane)?);
        ensure!(corner.iter().all(|&own| own >= 0), "a store cannot start at {corner:?}");
        ensure!(!map.has_gaps, "a store cannot have gaps");
        let (runs, thread) = (map.runs(&corner)?, context.thread(lane));
        let work = context.work(move |machine| {
            let mut dense = vec![0; map.box_bytes()];
            for_each_chunk(machine, &map, source, |offset, chunk| {
                dense[offset..][..16].copy_from_slice(chunk)
            })?;
            for (address, place) in runs {
                machine.write(address, place.len(), 1)?.copy_from_slice(&dense[place]);
            }
            Ok(())
        });
        context.machine.groups[thread][CopyKind::Bulk as usize].unfinished.push_back(work);
        Ok(())
    })
}

pub fn edit_map(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore_memory_order();
    if decoder.has("cp_fenceproxy") && decoder.has("tensormap::generic") {
        let (to, from) = (decoder.space(), decoder.space());
        let (target, source) = (decoder.address(0, to)?, decoder.address(1, from)?);
        return as_a_warp(decoder, move |context| {
            let lane = context.first_lane();
            let (target, source) = (context.address(target, lane)?, context.address(source, lane)?);
            let map = context.machine.read(source, MAP_BYTES, MAP_BYTES)?.to_vec();
            context.machine.write(target, MAP_BYTES, MAP_BYTES)?.copy_from_slice(&map);
            Ok(Flow::Next)
        });
    }
    decoder.ignore(&["replace", "tile", "b1024"]);
    let (space, own) = (decoder.space(), decoder.take_type()?);
    let (address, value) = (decoder.address(0, space)?, decoder.register(decoder.operand_count() - 1)?);
    let axis = if decoder.operand_count() == 3 { decoder.number(1)? as usize } else { 0 };
    let field: fn(&mut TensorMap, usize) -> &mut u64 =
        match decoder.one_of(&["global_address", "global_dim", "global_stride"]) {
            Some("global_address") => |map, _| &mut map.address,
            Some("global_dim") if axis < 5 => |map, axis| &mut map.extents[axis],
            Some("global_stride") if axis < 4 => |map, axis| &mut map.strides[axis],
            _ => return decoder.unknown(),
        };
    in_each_lane(move |context, lane| {
        let (address, value) = (context.address(address, lane)?, own.extend(context.get(value, lane)));
        let bytes = context.machine.write(address, MAP_BYTES, MAP_BYTES)?;
        let mut map = TensorMap::from_bytes(bytes)?;
        *field(&mut map, axis) = value;
        bytes.copy_from_slice(map.to_words().map(u64::to_le_bytes).as_flattened());
        Ok(())
    })
}
