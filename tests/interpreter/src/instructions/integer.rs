//! Arithmetic on integers, bits and predicates.

use super::lanewise;
use crate::Result;
use crate::decoder::Decoder;
use crate::types::Type;
use crate::warp::Action;

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    let Ok(own) = decoder.take_type() else { return decoder.unknown() };
    // `unsigned` reads a value's bits without extending its sign.
    let (unsigned, bits) = (Type { is_signed: false, ..own }, u64::from(own.bits));
    let element = Type { elements: 1, ..own };
    match decoder.mnemonic {
        name @ ("min" | "max") => {
            let is_min = name == "min";
            let pick = move |[a, b]: [u64; 2]| {
                if (element.integer(a) < element.integer(b)) == is_min { a } else { b }
            };
            lanewise(decoder, move |inputs| own.for_each_element(inputs, pick))
        }
        _ if own.elements > 1 => decoder.unknown(),
        "add" => lanewise(decoder, |[a, b]| a.wrapping_add(b)),
        "sub" => lanewise(decoder, |[a, b]| a.wrapping_sub(b)),
        "neg" => lanewise(decoder, |[a]| a.wrapping_neg()),
        "abs" => lanewise(decoder, move |[a]| own.integer(a).unsigned_abs() as u64),
        "mul" | "mad" => multiply(decoder, own),
        // Dividing by zero gives an unspecified value, and does not trap.
        "div" => {
            lanewise(decoder, move |[a, b]| own.integer(a).checked_div(own.integer(b)).unwrap_or(-1) as u64)
        }
        "rem" => {
            lanewise(decoder, move |[a, b]| own.integer(a).checked_rem(own.integer(b)).unwrap_or(-1) as u64)
        }
        "and" => lanewise(decoder, |[a, b]| a & b),
        "or" => lanewise(decoder, |[a, b]| a | b),
        "xor" => lanewise(decoder, |[a, b]| a ^ b),
        "not" => lanewise(decoder, |[a]| !a),
        "lop3" => lanewise(decoder, |[a, b, c, table]| {
            let when = |value: u64, row: u64| if row != 0 { value } else { !value };
            let rows = (0..8).filter(|row| table >> row & 1 == 1);
            rows.fold(0, |all, row| all | when(a, row & 4) & when(b, row & 2) & when(c, row & 1))
        }),
        "shl" => lanewise(decoder, |[a, by]| a.unbounded_shl(by as u32)),
        "shr" => lanewise(decoder, move |[a, by]| (own.integer(a) >> (by as u32).min(64)) as u64),
        "shf" => funnel_shift(decoder),
        "popc" => lanewise(decoder, move |[a]| unsigned.extend(a).count_ones().into()),
        "clz" => lanewise(decoder, move |[a]| u64::from(unsigned.extend(a).leading_zeros()) + bits - 64),
        "brev" => lanewise(decoder, move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfind" if !own.is_signed => {
            let as_shift = decoder.has("shiftamt");
            let answer = move |top: u32| if as_shift { own.bits - 1 - top } else { top };
            lanewise(decoder, move |[a]| own.extend(a).checked_ilog2().map_or(u32::MAX, answer).into())
        }
        "bfe" => lanewise(decoder, move |[a, first, length]| match length & 0xFF {
            0 => 0,
            length => {
                Type { bits: length as u32, ..own }.extend((own.integer(a) >> (first & 0xFF).min(64)) as u64)
            }
        }),
        "bfi" => lanewise(decoder, |[field, base, first, length]| {
            let mask = (!u64::MAX.unbounded_shl(length as u32 & 0xFF)).unbounded_shl(first as u32 & 0xFF);
            base & !mask | field.unbounded_shl(first as u32 & 0xFF) & mask
        }),
        "prmt" => lanewise(decoder, |[a, b, selectors]| {
            let bytes = (b << 32 | a & 0xFFFF_FFFF).to_le_bytes();
            let pick = |selector: u64| match bytes[selector as usize & 7] {
                // The top bit of a selector asks for the byte's sign in every bit.
                byte if selector & 8 != 0 => (byte as i8 >> 7) as u8,
                byte => byte,
            };
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| pick(selectors >> shift))).into()
        }),
        "dp4a" => {
            let [left, right] = [own, decoder.take_type()?].map(|own| Type { bits: 8, ..own });
            lanewise(decoder, move |[a, b, c]| {
                let products =
                    [0, 8, 16, 24].map(|by| left.extend(a >> by).wrapping_mul(right.extend(b >> by)));
                products.into_iter().fold(c, u64::wrapping_add)
            })
        }
        "dp2a" => {
            let (left, right) = (Type { bits: 16, ..own }, Type { bits: 8, ..decoder.take_type()? });
            let first = if decoder.one_of(&["lo", "hi"]) == Some("hi") { 16 } else { 0 };
            lanewise(decoder, move |[a, b, c]| {
                let products =
                    [0, 8].map(|by| left.extend(a >> (2 * by)).wrapping_mul(right.extend(b >> (first + by))));
                products.into_iter().fold(c, u64::wrapping_add)
            })
        }
        "setp" => {
            // The comparison's result in three cases: a < b, a == b and a > b.
            let holds = match decoder.one_of(&["eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"]) {
                Some("eq") => [0, 1, 0],
                Some("ne") => [1, 0, 1],
                Some("lt" | "lo") => [1, 0, 0],
                Some("le" | "ls") => [1, 1, 0],
                Some("gt" | "hi") => [0, 0, 1],
                Some("ge" | "hs") => [0, 1, 1],
                _ => return decoder.unknown(),
            };
            lanewise(decoder, move |[a, b]| holds[(own.integer(a).cmp(&own.integer(b)) as i8 + 1) as usize])
        }
        _ => decoder.unknown(),
    }
}

fn multiply(decoder: &mut Decoder, own: Type) -> Result<Action> {
    let Some(part) = decoder.one_of(&["lo", "hi", "wide"]) else { return decoder.unknown() };
    let shift = if part == "hi" { own.bits } else { 0 };
    let product = move |a, b| (own.integer(a).wrapping_mul(own.integer(b)) >> shift) as u64;
    match decoder.mnemonic {
        "mul" => lanewise(decoder, move |[a, b]| product(a, b)),
        _ => lanewise(decoder, move |[a, b, c]| product(a, b).wrapping_add(c)),
    }
}

fn funnel_shift(decoder: &mut Decoder) -> Result<Action> {
    let is_left = decoder.one_of(&["l", "r"]) == Some("l");
    let wraps = decoder.one_of(&["wrap", "clamp"]) == Some("wrap");
    lanewise(decoder, move |[low, high, by]| {
        let (both, by) =
            (high << 32 | low & 0xFFFF_FFFF, if wraps { by as u32 & 31 } else { (by as u32).min(32) });
        if is_left { both << by >> 32 } else { both >> by }
    })
}
