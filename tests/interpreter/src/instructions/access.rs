//! Loads, stores and atomics.

use super::{in_each_lane, little_endian};
use crate::decoder::Decoder;
use crate::types::Type;
use crate::warp::Action;
use crate::{Result, ensure};

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore_memory_order();
    let (space, own, count) = (decoder.space(), decoder.take_type()?, decoder.count("v").unwrap_or(1));
    let (size, all) = (own.bytes(), own.bytes() * count);
    match decoder.mnemonic {
        // A register has 64 bits, so a `.b128` load keeps only the low half. That is enough for the answer of
        // `clusterlaunchcontrol` (see control.rs).
        "ld" => {
            let (results, address) = (decoder.list(0)?, decoder.address(1, space)?);
            in_each_lane(move |context, lane| {
                let address = context.address(address, lane)?;
                let bytes = context.machine.read(address, all, all)?;
                for (&result, bytes) in results.iter().zip(bytes.chunks_exact(size)) {
                    context.warp.registers[result][lane] = own.extend(little_endian(bytes));
                }
                Ok(())
            })
        }
        "st" if size <= 8 => {
            let (address, inputs) = (decoder.address(0, space)?, decoder.list(1)?);
            in_each_lane(move |context, lane| {
                let address = context.address(address, lane)?;
                let bytes = context.machine.write(address, all, all)?;
                for (&input, bytes) in inputs.iter().zip(bytes.chunks_exact_mut(size)) {
                    bytes.copy_from_slice(&context.warp.registers[input][lane].to_le_bytes()[..size]);
                }
                Ok(())
            })
        }
        "atom" | "red" if size <= 8 && count == 1 => {
            let combine = atomic_operation(decoder, own)?;
            let result = (decoder.mnemonic == "atom").then(|| decoder.register(0)).transpose()?;
            let first = usize::from(result.is_some());
            let (address, input) = (decoder.address(first, space)?, decoder.register(first + 1)?);
            in_each_lane(move |context, lane| {
                let (address, value) = (context.address(address, lane)?, context.get(input, lane));
                let bytes = context.machine.write(address, size, size)?;
                let old = little_endian(bytes);
                bytes.copy_from_slice(
                    &(combine(own.integer(old), own.integer(value)) as u64).to_le_bytes()[..size],
                );
                result.into_iter().for_each(|result| context.set(result, lane, old));
                Ok(())
            })
        }
        _ => decoder.unknown(),
    }
}

/// Takes the modifier that names the operation of an atomic or of `redux`, and returns that operation. Only
/// integers are supported.
pub fn atomic_operation(decoder: &mut Decoder, own: Type) -> Result<fn(i128, i128) -> i128> {
    ensure!(own.float.is_none(), "the interpreter knows this only of integers");
    Ok(match decoder.one_of(&["add", "min", "max", "and", "or", "xor", "exch", "inc"]) {
        Some("add") => |a, b| a + b,
        Some("min") => i128::min,
        Some("max") => i128::max,
        Some("and") => |a, b| a & b,
        Some("or") => |a, b| a | b,
        Some("xor") => |a, b| a ^ b,
        Some("exch") => |_, b| b,
        Some("inc") => |a, b| if a >= b { 0 } else { a + 1 },
        _ => return decoder.unknown(),
    })
}
