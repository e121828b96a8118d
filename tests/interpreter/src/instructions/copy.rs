//! `cp.async`, and the instructions that commit and wait for groups of those copies or of TMA's stores.
//!
//! A copy fills its target with `POISON` when it starts, and moves its bytes only when something waits for
//! it. So a kernel that reads the target too early gets NaN.

use super::in_each_lane;
use crate::decoder::{Decoder, Space};
use crate::machine::{CopyKind, POISON};
use crate::warp::Action;
use crate::{Result, ensure};

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore(&["async"]);
    let is_bulk = decoder.has("bulk");
    let kind = if is_bulk { CopyKind::Bulk } else { CopyKind::Plain };
    match decoder.one_of(&["commit_group", "wait_group", "wait_all", "mbarrier"]) {
        Some("commit_group") => in_each_lane(move |context, lane| {
            let thread = context.thread(lane);
            context.machine.groups[thread][kind as usize].commit();
            Ok(())
        }),
        Some("wait_group") => {
            decoder.ignore(&["read"]);
            let latest = decoder.number(0)? as usize;
            in_each_lane(move |context, lane| {
                let thread = context.thread(lane);
                let count = context.machine.groups[thread][kind as usize].before_latest(latest);
                context.machine.finish_copies(thread, kind, count)
            })
        }
        Some("wait_all") => in_each_lane(move |context, lane| {
            let thread = context.thread(lane);
            context.machine.groups[thread][kind as usize].commit();
            context.machine.finish_copies(thread, kind, usize::MAX)
        }),
        Some(_) if decoder.has("arrive") && decoder.has("noinc") => arrive_after_copies(decoder),
        None if !is_bulk => copy(decoder),
        _ => decoder.unknown(),
    }
}

/// `cp.async [target], [source], bytes{, bytes to read}`. The target's bytes past those that are read become
/// zero.
fn copy(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore_memory_order();
    let (to, from) = (decoder.space(), decoder.space());
    let (target, source, size) =
        (decoder.address(0, to)?, decoder.address(1, from)?, decoder.number(2)? as usize);
    ensure!(to == Space::Shared && matches!(size, 4 | 8 | 16), "cp.async cannot copy this");
    let read = decoder.register(decoder.operand_count().min(4) - 1)?;
    in_each_lane(move |context, lane| {
        let (target, source) = (context.address(target, lane)?, context.address(source, lane)?);
        let (read, thread) = (context.word(read, lane) as usize, context.thread(lane));
        ensure!(read <= size, "a copy of {size} bytes cannot read {read}");
        context.machine.write(target, size, size)?.fill(POISON);
        let work = context.work(move |machine| {
            let mut bytes = [0; 16];
            if read > 0 {
                bytes[..read].copy_from_slice(machine.read(source, read, size)?);
            }
            machine.write(target, size, size).map(|target| target.copy_from_slice(&bytes[..size]))
        });
        context.machine.groups[thread][CopyKind::Plain as usize].unfinished.push_back(work);
        Ok(())
    })
}

fn arrive_after_copies(decoder: &mut Decoder) -> Result<Action> {
    let (space, _) = (decoder.space(), decoder.take_type()?);
    let barrier = decoder.address(0, space)?;
    in_each_lane(move |context, lane| {
        let (barrier, thread) = (context.address(barrier, lane)?, context.thread(lane));
        let count = context.machine.groups[thread][CopyKind::Plain as usize].started();
        let work = context.work(move |machine| {
            machine.finish_copies(thread, CopyKind::Plain, count)?;
            machine.mbarrier(barrier)?.arrive(1)
        });
        context.machine.start(None, work);
        Ok(())
    })
}
