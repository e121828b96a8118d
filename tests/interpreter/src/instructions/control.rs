//! Branches, exits, and `clusterlaunchcontrol`, by which a cluster takes over the work of a cluster that has
//! not started.

use super::{in_each_lane, lanewise};
use crate::Result;
use crate::decoder::{Decoder, Space};
use crate::machine::in_block;
use crate::warp::{Action, Flow};

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore(&["uni"]);
    match decoder.mnemonic {
        "bra" => {
            let target = decoder.label(0)?;
            Ok(Box::new(move |_| Ok(Flow::Jump(target))))
        }
        "ret" | "exit" => Ok(Box::new(|_| Ok(Flow::Exit))),
        "clusterlaunchcontrol" => launch_control(decoder),
        _ => Err("the kernel trapped".into()),
    }
}

/// The manual leaves the format of `try_cancel`'s answer open. Here it holds the x, y and z of the cancelled
/// cluster's first block, starting at these bits. It is `NO_CLUSTER` if no cluster was left.
const SHIFTS: [u32; 3] = [0, 32, 48];
const MASKS: [u64; 3] = [0xFFFF_FFFF, 0xFFFF, 0xFFFF];
const NO_CLUSTER: u64 = u64::MAX;
const ANSWER_BYTES: usize = 16;

fn launch_control(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore(&["query_cancel", "pred", "v4", "b32", "b128", "async", "mbarrier::complete_tx::bytes"]);
    if decoder.has("is_canceled") {
        return lanewise(decoder, |[answer]| (answer != NO_CLUSTER).into());
    }
    if decoder.has("get_first_ctaid") {
        let (results, answer) = (decoder.array::<4>(0)?, decoder.register(1)?);
        return in_each_lane(move |context, lane| {
            let answer = context.get(answer, lane);
            (0..3).for_each(|axis| context.set(results[axis], lane, answer >> SHIFTS[axis] & MASKS[axis]));
            Ok(())
        });
    }
    if !decoder.has("try_cancel")
        || !decoder.has("multicast::cluster::all")
        || decoder.space() != Space::Shared
    {
        return decoder.unknown();
    }
    let (target, barrier) = (decoder.address(0, Space::Shared)?, decoder.address(1, Space::Shared)?);
    in_each_lane(move |context, lane| {
        let (target, barrier) = (context.address(target, lane)?, context.address(barrier, lane)?);
        let work = context.work(move |machine| {
            let pack = |block: [u32; 3]| (0..3).map(|axis| u64::from(block[axis]) << SHIFTS[axis]).sum();
            let answer = u128::from(machine.unstarted.pop().map_or(NO_CLUSTER, pack)).to_le_bytes();
            (0..machine.blocks.len()).try_for_each(|rank| {
                machine.write(in_block(target, rank), ANSWER_BYTES, ANSWER_BYTES)?.copy_from_slice(&answer);
                machine.mbarrier(in_block(barrier, rank))?.complete_bytes(ANSWER_BYTES)
            })
        });
        context.machine.start(None, work);
        Ok(())
    })
}
