//! `ldmatrix` and `stmatrix`, which move 8 by 8 matrices of 16-bit elements.
//!
//! Lane `8 * m + r` gives the address of row `r` of matrix `m`. Lane `l` holds elements `2 * (l % 4)` and the
//! next, of row `l / 4`, or of that column with `.trans`.
//!
//! `ldmatrix` can also read rows of sixteen 4-bit codes, each row followed by eight unused bytes. It puts each
//! code in the low half of a byte (see CUTLASS's `fp4_shift_A`), and hands those bytes out in the same way.

use super::as_a_warp;
use crate::decoder::Decoder;
use crate::warp::{Action, Flow};
use crate::{Result, ensure};

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    let (space, is_load, transposes) =
        (decoder.space(), decoder.mnemonic == "ldmatrix", decoder.has("trans"));
    let unpacks =
        is_load && !transposes && ["m8n16", "b8x16", "b4x16_p64"].iter().all(|own| decoder.has(own));
    if !(unpacks || decoder.has("m8n8") && decoder.has("b16")) {
        return decoder.unknown();
    }
    let (registers, rows) =
        (decoder.list(usize::from(!is_load))?, decoder.address(usize::from(is_load), space)?);
    ensure!(decoder.count("x") == Some(registers.len()), "there must be a register for each matrix");
    // Returns the lane that holds an element, and the element's shift within that lane's register.
    let holder = move |row: usize, column: usize| {
        let (row, column) = if transposes { (column, row) } else { (row, column) };
        (4 * row + column / 2, 16 * (column % 2))
    };
    as_a_warp(decoder, move |context| {
        // All addresses are read first, because a load may overwrite the register that holds them.
        let addresses: Vec<u64> =
            (0..8 * registers.len()).map(|lane| context.address(rows, lane)).collect::<Result<_>>()?;
        for (&register, addresses) in registers.iter().zip(addresses.chunks(8)) {
            let values = &mut context.warp.registers[register];
            if is_load {
                values.fill(0);
            }
            for (row, &address) in addresses.iter().enumerate() {
                let elements = context.machine.write(address, 16, 16)?.as_chunks_mut::<2>().0;
                for column in 0..elements.len() {
                    let (lane, shift) = holder(row, column);
                    if unpacks {
                        let codes = elements.as_flattened()[column];
                        values[lane] |= u64::from(u16::from_le_bytes([codes & 15, codes >> 4])) << shift;
                    } else if is_load {
                        values[lane] |= u64::from(u16::from_le_bytes(elements[column])) << shift;
                    } else {
                        elements[column] = ((values[lane] >> shift) as u16).to_le_bytes();
                    }
                }
            }
        }
        Ok(Flow::Next)
    })
}
