//! Defines what each instruction does. Each `decode` function reads an instruction's modifiers and operands
//! once, and returns a closure that runs the instruction.

mod access;
mod barrier;
mod control;
mod convert;
mod copy;
mod exchange;
mod float;
mod integer;
mod matrix;
mod mma;
mod tcgen05;
mod tcgen05_mma;
mod tma;

use crate::Result;
use crate::decoder::Decoder;
use crate::warp::{Action, Context, Flow, each};

pub fn decode(mut decoder: Decoder) -> Result<Action> {
    let (mnemonic, own) = (decoder.mnemonic, &mut decoder);
    let action = match mnemonic {
        "bra" | "ret" | "exit" | "trap" | "brkpt" | "clusterlaunchcontrol" => control::decode(own),
        "fence" | "membar" | "prefetch" | "griddepcontrol" | "nanosleep" | "setmaxnreg" => {
            without_effect(own)
        }
        "mov" | "selp" | "cvt" | "cvta" | "mapa" => convert::decode(own),
        "ld" | "st" | "atom" | "red" => access::decode(own),
        "shfl" | "vote" | "elect" | "redux" | "match" | "activemask" => exchange::decode(own),
        "bar" | "barrier" => barrier::decode(own),
        "mbarrier" => barrier::mbarrier(own),
        "cp" if own.has("prefetch") => without_effect(own),
        "cp" if own.has("tensor") => tma::copy(own),
        "cp" => copy::decode(own),
        "tensormap" => tma::edit_map(own),
        "ldmatrix" | "stmatrix" => matrix::decode(own),
        "mma" => mma::decode(own),
        "tcgen05" if own.has("mma") => tcgen05_mma::decode(own),
        "tcgen05" => tcgen05::decode(own),
        _ if own.is_of_floats() => float::decode(own),
        _ => integer::decode(own),
    }?;
    decoder.finish().map(|()| action)
}

/// Decodes an instruction that does nothing here: one that only affects speed, or that orders accesses or
/// kernels. The interpreter keeps every access in order, and never overlaps two kernels.
fn without_effect(decoder: &mut Decoder) -> Result<Action> {
    decoder.ignore_the_rest();
    Ok(Box::new(|_| Ok(Flow::Next)))
}

/// Decodes an instruction that sets its first operand to a function of the next `N` operands, in each lane.
fn lanewise<const N: usize>(
    decoder: &mut Decoder,
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Result<Action> {
    let (result, inputs) = (decoder.register(0)?, decoder.registers::<N>(1)?);
    crate::ensure!(decoder.operand_count() == N + 1, "the interpreter knows this only with {N} inputs");
    Ok(Box::new(move |context| {
        let registers = &mut context.warp.registers;
        if context.lanes == u32::MAX {
            let inputs = inputs.map(|input| &registers[input]);
            registers[result] = std::array::from_fn(|lane| function(inputs.map(|input| input[lane])));
        } else {
            for lane in each(context.lanes) {
                registers[result][lane] = function(inputs.map(|input| registers[input][lane]));
            }
        }
        Ok(Flow::Next)
    }))
}

/// Makes an instruction that each lane runs by itself.
fn in_each_lane(run: impl Fn(&mut Context, usize) -> Result<()> + Send + Sync + 'static) -> Result<Action> {
    Ok(Box::new(move |context| {
        each(context.lanes).try_for_each(|lane| run(context, lane)).map(|()| Flow::Next)
    }))
}

/// Makes an instruction that a whole warp runs as one, once all its live lanes have reached it.
fn as_a_warp(
    decoder: &mut Decoder,
    run: impl Fn(&mut Context) -> Result<Flow> + Send + Sync + 'static,
) -> Result<Action> {
    decoder.ignore(&["sync", "aligned"]);
    Ok(Box::new(move |context| if context.has_all(u32::MAX) { run(context) } else { Ok(Flow::Wait) }))
}

/// Reads bytes as a little-endian integer. Only the first eight count.
fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
