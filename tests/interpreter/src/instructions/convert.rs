//! Moves between registers, and conversions of values and of addresses.

use super::float::clamp_to_unit;
use super::{in_each_lane, lanewise};
use crate::Result;
use crate::decoder::{Decoder, Space};
use crate::machine::{SHARED, in_block};
use crate::types::{Rounding, Type};
use crate::warp::Action;

const LOW_WORD: u64 = 0xFFFF_FFFF;

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    let own = decoder.take_type()?;
    match decoder.mnemonic {
        "mov" => pack_or_unpack(decoder, own),
        "selp" => lanewise(decoder, |[a, b, predicate]| if predicate & 1 == 1 { a } else { b }),
        "cvta" => match (decoder.has("to"), decoder.space()) {
            (_, Space::Generic) => lanewise(decoder, |[address]| address),
            (true, _) => lanewise(decoder, |[address]| address & LOW_WORD),
            (false, _) => lanewise(decoder, |[address]| SHARED | address & LOW_WORD),
        },
        "mapa" => {
            let mask = if decoder.space() == Space::Generic { u64::MAX } else { LOW_WORD };
            lanewise(decoder, move |[address, rank]| in_block(address, rank as u8 as usize) & mask)
        }
        _ => convert(decoder, own),
    }
}

/// Decodes `mov`, which may pack a vector into one register or unpack one. A vector's first element has the
/// low bits.
fn pack_or_unpack(decoder: &mut Decoder, own: Type) -> Result<Action> {
    let (results, inputs) = (decoder.list(0)?, decoder.list(1)?);
    if own.bits > 64 {
        return decoder.unknown();
    }
    if decoder.register(0).is_ok() && decoder.register(1).is_ok() {
        return lanewise(decoder, |[value]| value);
    }
    let [result_bits, input_bits] = [&results, &inputs].map(|list| own.bits as usize / list.len());
    in_each_lane(move |context, lane| {
        let piece = |index: usize| context.get(inputs[index], lane) & u64::MAX >> (64 - input_bits);
        let whole = (0..inputs.len()).fold(0, |all, index| all | piece(index) << (index * input_bits));
        for (index, &result) in results.iter().enumerate() {
            context.set(result, lane, whole >> (index * result_bits));
        }
        Ok(())
    })
}

fn convert(decoder: &mut Decoder, to: Type) -> Result<Action> {
    let from = decoder.take_type()?;
    let (flushes, saturates) = (decoder.has("ftz"), decoder.has("sat"));
    let to_integer = decoder.rounding("i");
    let read = move |code: u64| match from.float {
        Some(float) => float.decode(if flushes { float.flush(code) } else { code }),
        None => from.integer(code) as f64,
    };
    let Some(float) = to.float else {
        let most = (1i128 << (to.bits - u32::from(to.is_signed))) - 1;
        let clamp = move |value: i128| value.clamp(if to.is_signed { -most - 1 } else { 0 }, most) as u64;
        return match to_integer {
            // A conversion from a float to an integer always saturates, and NaN gives zero.
            Some(rounding) => lanewise(decoder, move |[code]| clamp(rounding.to_integer(read(code)) as i128)),
            None if saturates => lanewise(decoder, move |[value]| clamp(from.integer(value))),
            None => lanewise(decoder, move |[value]| to.extend(from.extend(value))),
        };
    };
    let (rounding, stays_finite) =
        (decoder.rounding("").unwrap_or(Rounding::Nearest), decoder.has("satfinite"));
    let one = move |code: u64| {
        let value = to_integer.map_or(read(code), |rounding| rounding.to_integer(read(code)));
        let code = float.encode(if saturates { clamp_to_unit(value) } else { value }, rounding, stays_finite);
        if flushes { float.flush(code) } else { code }
    };
    match (to.elements, from.elements) {
        (1, 1) => lanewise(decoder, move |[value]| one(value)),
        // The first input goes to the upper half.
        (2, 1) => lanewise(decoder, move |[upper, lower]| one(upper) << to.bits | one(lower)),
        (2, 2) => lanewise(decoder, move |[pair]| one(pair >> from.bits) << to.bits | one(pair)),
        _ => decoder.unknown(),
    }
}
