//! Instructions in which the lanes of a warp exchange values.

use super::access::atomic_operation;
use crate::decoder::Decoder;
use crate::warp::{Action, Context, Flow, each};
use crate::{Result, ensure};

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore(&["sync"]);
    let mnemonic = decoder.mnemonic;
    match mnemonic {
        "shfl" => shuffle(decoder),
        "elect" => among_members(decoder, |_, lane, members| {
            let leader = members.trailing_zeros();
            [leader.into(), (lane as u32 == leader).into()]
        }),
        "vote" => {
            let (predicate, _) = (decoder.predicate(1)?, decoder.take_type()?);
            let answer: fn(u32, u32) -> u32 = match decoder.one_of(&["all", "any", "ballot"]) {
                Some("all") => |ayes, members| (ayes == members).into(),
                Some("any") => |ayes, _| (ayes != 0).into(),
                Some("ballot") => |ayes, _| ayes,
                _ => return decoder.unknown(),
            };
            among_members(decoder, move |context, _, members| {
                [answer(context.warp.lanes_where(predicate) & members, members).into(), 0]
            })
        }
        "redux" => {
            let (own, input) = (decoder.take_type()?, decoder.register(1)?);
            let combine = atomic_operation(decoder, own)?;
            among_members(decoder, move |context, _, members| {
                let values = each(members).map(|lane| own.integer(context.get(input, lane)));
                [values.reduce(combine).unwrap_or_default() as u64, 0]
            })
        }
        "match" if decoder.has("any") => {
            let (own, input) = (decoder.take_type()?, decoder.register(1)?);
            among_members(decoder, move |context, lane, members| {
                let value = |lane| own.extend(context.get(input, lane));
                [each(members).filter(|&other| value(other) == value(lane)).map(|other| 1 << other).sum(), 0]
            })
        }
        "activemask" => {
            let (result, _) = (decoder.register(0)?, decoder.take_type()?);
            Ok(Box::new(move |context| {
                let lanes = context.lanes;
                context.set_each(result, |_| lanes.into());
                Ok(Flow::Next)
            }))
        }
        _ => decoder.unknown(),
    }
}

/// Decodes an instruction whose last operand is a mask of the lanes to wait for. `results` gets a lane and
/// the mask's lanes that have not exited, and returns that lane's two results, which PTX writes as `d|p`.
fn among_members(
    decoder: &mut Decoder,
    results: impl Fn(&Context, usize, u32) -> [u64; 2] + Send + Sync + 'static,
) -> Result<Action> {
    let (targets, mask) = (decoder.list(0)?, decoder.register(decoder.operand_count() - 1)?);
    Ok(Box::new(move |context| {
        let mut all = [[0; 2]; 32];
        for lane in each(context.lanes) {
            let members = context.word(mask, lane);
            ensure!(members >> lane & 1 == 1, "lane {lane} is not in its own mask, {members:#x}");
            if !context.has_all(members) {
                return Ok(Flow::Wait);
            }
            all[lane] = results(context, lane, members & context.lanes);
        }
        for (index, &target) in targets.iter().enumerate() {
            context.set_each(target, |lane| all[lane][index]);
        }
        Ok(Flow::Next)
    }))
}

fn shuffle(decoder: &mut Decoder) -> Result<Action> {
    let ([input, distance, limits], _) = (decoder.registers(1)?, decoder.take_type()?);
    // `source` computes the lane to read from this lane, its operand `b` and the mask of its segment of the
    // warp.
    let mode = decoder.one_of(&["up", "down", "bfly", "idx"]);
    let source: fn(i32, i32, i32) -> i32 = match mode {
        Some("up") => |lane, b, _| lane - b,
        Some("down") => |lane, b, _| lane + b,
        Some("bfly") => |lane, b, _| lane ^ b,
        Some("idx") => |lane, b, segment| lane & segment | b & !segment,
        _ => return decoder.unknown(),
    };
    let is_up = mode == Some("up");
    among_members(decoder, move |context, lane, members| {
        let (b, c) = (context.word(distance, lane) as i32 & 31, context.word(limits, lane) as i32);
        let segment = c >> 8 & 31;
        let (source, limit) = (source(lane as i32, b, segment), lane as i32 & segment | c & 31 & !segment);
        let is_in_range = if is_up { source >= limit } else { source <= limit };
        let source = if is_in_range { source as usize } else { lane };
        // Reading from a lane outside the mask is undefined, so it gives all ones.
        [if members >> source & 1 == 1 { context.get(input, source) } else { u64::MAX }, is_in_range.into()]
    })
}
