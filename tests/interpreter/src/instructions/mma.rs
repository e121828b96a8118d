//! `mma.sync` of 16 rows by 8 columns, over 32 bytes of K, with or without block scales.
//!
//! The layouts are those of the manual's "Matrix Fragments for mma", and of CUTLASS's `MMA_Traits`. In both,
//! the lanes form eight groups of four.

use super::as_a_warp;
use crate::decoder::Decoder;
use crate::symbols::Register;
use crate::tensor_core::{self, Element, K_BYTES, Padding, Scale};
use crate::types::{E2M1, F32};
use crate::warp::{Action, Context, Flow, LANES};
use crate::{Result, ensure};

const ROWS: usize = 16;
const COLUMNS: usize = 8;

/// One operand's block scales: the register that holds them, and the selector `{byte, thread}`.
#[derive(Clone, Copy)]
struct Scales {
    data: Register,
    selector: [Register; 2],
    format: Scale,
    /// The number of scales that each row or column has in one instruction.
    count: usize,
}

impl Scales {
    /// Returns the scales of row `index` of A, or of column `index` of B.
    fn of(self, context: &Context, index: usize, is_a: bool) -> Result<impl Iterator<Item = f64> + use<>> {
        let [byte, thread] = self.selector.map(|own| context.get(own, 0) as u16 as usize);
        let is_valid = byte < 4 && byte % self.count == 0 && thread < if is_a { 2 } else { 4 };
        ensure!(is_valid, "{{{byte}, {thread}}} is not a valid selector of scales");
        // Each group of four lanes serves two rows of A and one column of B. The selector's `thread` picks
        // the two lanes that hold those rows' scales, or the one lane that holds that column's.
        let lane = index % 8 * 4 + if is_a { 2 * thread + index / 8 } else { thread };
        let bytes = context.word(self.data, lane).to_le_bytes();
        Ok((byte..byte + self.count).map(move |byte| self.format.decode(bytes[byte])))
    }
}

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    let k = decoder.count("m16n8k");
    let types = [(); 4].map(|()| decoder.take_type().ok().and_then(|own| own.float));
    let [Some(F32), Some(a_type), Some(b_type), Some(F32)] = types else { return decoder.unknown() };
    let kind = decoder.one_of(&["kind::mxf8f6f4", "kind::mxf4nvf4"]);
    let [a_type, b_type] = [a_type, b_type].map(|float| match (kind, float) {
        (Some("kind::mxf8f6f4"), E2M1) => Element::padded_e2m1(Padding::AroundEachCode),
        _ => Element::new(float),
    });
    if !decoder.has("row") || !decoder.has("col") || k != Some(a_type.k()) || k != Some(b_type.k()) {
        return decoder.unknown();
    }
    let (d, a, b, c) =
        (decoder.array::<4>(0)?, decoder.array::<4>(1)?, decoder.array::<2>(2)?, decoder.array::<4>(3)?);
    let scales = kind.map(|kind| scales(decoder, kind)).transpose()?;
    as_a_warp(decoder, move |context| {
        let k = a_type.k();
        // A group of four lanes holds the 32 bytes of a row or a column, in two registers of each lane.
        let bytes = |group: usize, halves: [Register; 2]| {
            let words: [[u8; 4]; 8] =
                std::array::from_fn(|i| context.word(halves[i / 4], 4 * group + i % 4).to_le_bytes());
            <[u8; K_BYTES]>::try_from(words.as_flattened()).expect("eight words")
        };
        let (mut rows, mut columns) = (vec![0.; ROWS * k], vec![0.; COLUMNS * k]);
        for (row, values) in rows.chunks_mut(k).enumerate() {
            a_type.decode(&bytes(row % 8, [a[row / 8], a[2 + row / 8]]), values);
            if let Some([scales, _]) = scales {
                tensor_core::scale(values, scales.count, scales.of(context, row, true)?);
            }
        }
        for (column, values) in columns.chunks_mut(k).enumerate() {
            b_type.decode(&bytes(column, b), values);
            if let Some([_, scales]) = scales {
                tensor_core::scale(values, scales.count, scales.of(context, column, false)?);
            }
        }
        let sums = [0, 1, 2, 3].map(|index| {
            std::array::from_fn::<_, LANES, _>(|lane| {
                let (row, column) = (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2);
                let addend = context.word(c[index], lane);
                tensor_core::accumulate(addend, &rows[row * k..][..k], &columns[column * k..][..k]).into()
            })
        });
        d.into_iter().zip(sums).for_each(|(register, values)| context.warp.registers[register] = values);
        Ok(Flow::Next)
    })
}

fn scales(decoder: &mut Decoder, kind: &str) -> Result<[Scales; 2]> {
    let kind = decoder.has("block_scale").then_some(kind);
    let vector = decoder.one_of(&["scale_vec::1X", "scale_vec::4X"]);
    let (count, format) = match (kind, vector, decoder.one_of(&["ue8m0", "ue4m3"])) {
        (Some("kind::mxf8f6f4"), Some("scale_vec::1X"), Some("ue8m0")) => (1, Scale::Ue8m0),
        (Some("kind::mxf4nvf4"), Some("scale_vec::4X"), Some("ue4m3")) => (4, Scale::Ue4m3),
        _ => return decoder.unknown(),
    };
    let mut of = |index| {
        Result::Ok(Scales {
            data: decoder.array::<1>(index)?[0],
            selector: decoder.array(index + 1)?,
            format,
            count,
        })
    };
    Ok([of(4)?, of(6)?])
}
