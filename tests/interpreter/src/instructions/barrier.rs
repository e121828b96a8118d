//! The barriers of a warp, of a block and of a cluster, and mbarriers.

use super::{as_a_warp, in_each_lane};
use crate::decoder::Decoder;
use crate::machine::split_shared;
use crate::mbarrier::Mbarrier;
use crate::warp::{Action, Flow, LANES, each};
use crate::{Result, ensure};

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    if decoder.has("warp") && decoder.has("sync") {
        let mask = decoder.register(0)?;
        return Ok(Box::new(move |context| Ok(Flow::SyncWarp(context.word(mask, context.first_lane())))));
    }
    if decoder.has("cluster") { of_cluster(decoder) } else { of_block(decoder) }
}

/// Decodes `bar.sync id{, threads}`, `bar.arrive id, threads` and `bar.red result, id{, threads}, predicate`.
fn of_block(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore(&["cta"]);
    let (waits, reduces) = (!decoder.has("arrive"), decoder.has("red"));
    let reduction = if reduces {
        // Computes the result from the numbers of threads whose predicate is false and true.
        let answer: fn([u32; 2]) -> u32 = match decoder.one_of(&["and", "or", "popc"]) {
            Some("and") => |[noes, _]| (noes == 0).into(),
            Some("or") => |[_, ayes]| (ayes > 0).into(),
            _ => |[_, ayes]| ayes,
        };
        decoder.take_type()?;
        Some((decoder.register(0)?, decoder.predicate(decoder.operand_count() - 1)?, answer))
    } else {
        None
    };
    let first = usize::from(reduces);
    let id = decoder.register(first)?;
    let threads =
        (decoder.operand_count() > 2 * first + 1).then(|| decoder.register(first + 1)).transpose()?;
    as_a_warp(decoder, move |context| {
        let lane = context.first_lane();
        let (id, threads) = (context.word(id, lane), threads.map(|own| context.word(own, lane) as usize));
        ensure!(
            id < 16 && threads.unwrap_or(0) % LANES == 0,
            "barrier {id} cannot wait for {threads:?} threads"
        );
        let block = &mut context.machine.blocks[context.warp.rank];
        let barrier = &mut block.barriers[id as usize];
        let ayes =
            reduction.map_or(0, |(_, predicate, _)| context.warp.lanes_where(predicate) & context.lanes);
        let generation = *context.warp.at_barrier.get_or_insert_with(|| {
            context.machine.arrivals += 1;
            barrier.warps += 1;
            barrier.votes[0] += (context.lanes & !ayes).count_ones();
            barrier.votes[1] += ayes.count_ones();
            barrier.generation
        });
        if barrier.generation == generation {
            barrier.open_at(threads.map_or(block.live_warps, |threads| threads / LANES));
        }
        if waits && barrier.generation == generation {
            return Ok(Flow::Wait);
        }
        let votes = barrier.last_votes;
        context.warp.at_barrier = None;
        if let Some((result, _, answer)) = reduction {
            context.set_each(result, |_| answer(votes).into());
        }
        Ok(Flow::Next)
    })
}

fn of_cluster(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore_memory_order();
    let Some(half) = decoder.one_of(&["arrive", "wait"]) else { return decoder.unknown() };
    let arrives = half == "arrive";
    as_a_warp(decoder, move |context| {
        let (barrier, arrived_in) =
            (&mut context.machine.cluster_barrier, &mut context.warp.at_cluster_barrier);
        ensure!(
            arrived_in.is_none() == arrives,
            "a warp must arrive and wait in turn at its cluster's barrier"
        );
        if arrives {
            barrier.warps += 1;
            *arrived_in = Some(barrier.generation);
        }
        barrier.open_at(context.machine.blocks.iter().map(|block| block.live_warps).sum());
        let may_go_on = arrives || arrived_in.take_if(|own| *own != barrier.generation).is_some();
        Ok(if may_go_on { Flow::Next } else { Flow::Wait })
    })
}

pub fn mbarrier(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore_memory_order();
    decoder.ignore(&["b64"]);
    let space = decoder.space();
    match decoder.one_of(&["init", "arrive", "expect_tx", "try_wait", "test_wait"]) {
        Some("init") => {
            let (address, count) = (decoder.address(0, space)?, decoder.register(1)?);
            in_each_lane(move |context, lane| {
                let (address, new) =
                    (context.address(address, lane)?, Mbarrier::new(context.word(count, lane))?);
                context.machine.write(address, 8, 8)?;
                let (rank, offset) = split_shared(address);
                context.machine.block(rank)?.mbarriers.insert(offset, new);
                Ok(())
            })
        }
        // The state token that `arrive` returns is not written. Only the waits without `.parity` read it, and
        // the interpreter does not support them.
        Some("arrive") => {
            let (address, expects) = (decoder.address(1, space)?, decoder.has("expect_tx"));
            let number = (decoder.operand_count() > 2).then(|| decoder.register(2)).transpose()?;
            in_each_lane(move |context, lane| {
                let (address, number) =
                    (context.address(address, lane)?, number.map_or(1, |own| context.word(own, lane)));
                let barrier = context.machine.mbarrier(address)?;
                if expects {
                    barrier.expect_bytes(number).and_then(|()| barrier.arrive(1))
                } else {
                    barrier.arrive(number)
                }
            })
        }
        Some("expect_tx") => {
            let (address, bytes) = (decoder.address(0, space)?, decoder.register(1)?);
            in_each_lane(move |context, lane| {
                let (address, bytes) = (context.address(address, lane)?, context.word(bytes, lane));
                context.machine.mbarrier(address)?.expect_bytes(bytes)
            })
        }
        Some(_) if decoder.has("parity") => {
            let (result, address, parity) =
                (decoder.register(0)?, decoder.address(1, space)?, decoder.register(2)?);
            Ok(Box::new(move |context| {
                let (mut flow, mut last) = (Flow::FailedPoll, None);
                for lane in each(context.lanes) {
                    // The lanes nearly always poll the same barrier and parity, so the last lane's answer is
                    // reused.
                    let asked = (context.address(address, lane)?, context.get(parity, lane));
                    let has_ended = match last {
                        Some((same, answer)) if same == asked => answer,
                        _ => context.machine.mbarrier(asked.0)?.has_ended(asked.1),
                    };
                    last = Some((asked, has_ended));
                    context.set(result, lane, has_ended.into());
                    if has_ended {
                        flow = Flow::Next;
                    }
                }
                Ok(flow)
            }))
        }
        _ => decoder.unknown(),
    }
}
