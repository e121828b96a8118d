//! `tcgen05.mma`, with 128 rows of A in each block and sums in FP32. It is asynchronous, and reads its
//! operands only when it finishes, so a kernel that overwrites them too early gets a wrong result.
//!
//! Row `m` of a block's result is lane `m` of its tensor memory. In a pair, each block holds half of B, and
//! multiplies its rows of A by both halves.

use super::in_each_lane;
use super::tcgen05::blocks_of;
use crate::decoder::{Decoder, Space};
use crate::machine::Machine;
use crate::matrix_descriptor::MatrixDescriptor;
use crate::tensor_core::{self, Element, K_BYTES, Padding, Scale};
use crate::tensor_memory::split;
use crate::types::{BF16, E2M1, E4M3, E5M2, F16};
use crate::warp::Action;
use crate::{Result, ensure};

const BLOCK_ROWS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    F16,
    Mxf8f6f4,
    /// NVFP4, which has a scale for every 16 values.
    Mxf4nvf4,
}

struct Operand {
    matrix: MatrixDescriptor,
    element: Element,
    is_along_k: bool,
    scales: Option<Scales>,
}

/// Where an operand's scales lie in tensor memory. As in CUTLASS's `tmem_sf_frg`, row `r` has its scales in
/// lane `r % 32` of column `column + r / 32`. They are `count` bytes of that cell, from `first_byte` on.
#[derive(Clone, Copy)]
struct Scales {
    column: usize,
    first_byte: usize,
    count: usize,
    format: Scale,
}

struct Multiply {
    operands: [Operand; 2],
    columns: usize,
    /// The address of the accumulators in tensor memory.
    result: u32,
    accumulates: bool,
}

pub fn decode(decoder: &mut Decoder) -> Result<Action> {
    let cta_group = decoder.count("cta_group::").unwrap_or(1);
    let kind = decoder.one_of(&["kind::f16", "kind::mxf8f6f4", "kind::mxf4nvf4"]);
    let kind = match (kind, decoder.has("block_scale"), decoder.one_of(&["block16", "scale_vec::4X"])) {
        (Some("kind::f16"), false, None) => Kind::F16,
        (Some("kind::mxf8f6f4"), true, None) => Kind::Mxf8f6f4,
        (Some("kind::mxf4nvf4"), true, Some(_)) => Kind::Mxf4nvf4,
        _ => return decoder.unknown(),
    };
    let (result, [a, b, descriptor]) = (decoder.address(0, Space::Generic)?, decoder.registers(1)?);
    let (scales, disabled_lanes, accumulates) = match (kind, decoder.operand_count()) {
        (Kind::F16, 6) => (vec![], decoder.list(4)?, decoder.register(5)?),
        (Kind::F16, _) => return decoder.unknown(),
        _ => (
            vec![decoder.address(4, Space::Generic)?, decoder.address(5, Space::Generic)?],
            vec![],
            decoder.register(6)?,
        ),
    };
    in_each_lane(move |context, lane| {
        ensure!(disabled_lanes.iter().all(|&own| context.word(own, lane) == 0), "we cannot disable lanes");
        let descriptor = InstructionDescriptor(context.word(descriptor, lane));
        let operand = |side: usize| {
            let scales = scales.get(side).map(|&own| context.address(own, lane)).transpose()?;
            descriptor.operand(kind, side, context.get([a, b][side], lane), scales.map(|own| own as u32))
        };
        let multiply = Multiply {
            operands: [operand(0)?, operand(1)?],
            columns: descriptor.columns(kind, cta_group)?,
            result: context.address(result, lane)? as u32,
            accumulates: context.get(accumulates, lane) & 1 == 1,
        };
        let blocks = blocks_of(context.warp.rank, cta_group);
        let work = context
            .work(move |machine| blocks.clone().try_for_each(|rank| multiply.run(machine, rank, cta_group)));
        context.machine.start(Some(context.thread(lane)), work);
        Ok(())
    })
}

/// The fields are those of CUTLASS's `UMMA::InstrDescriptor` and `UMMA::InstrDescriptorBlockScaled`.
#[derive(Clone, Copy)]
struct InstructionDescriptor(u32);

impl InstructionDescriptor {
    fn field(self, first: usize, bits: usize) -> usize {
        self.0 as usize >> first & ((1 << bits) - 1)
    }

    /// Returns the instruction's N, after checking the fields that belong to neither operand.
    fn columns(self, kind: Kind, cta_group: usize) -> Result<usize> {
        let (rows, columns) = (16 * self.field(24, 5), 8 * self.field(17, 6));
        // These fields ask for sparsity, saturation, negation or a longer K, none of which is supported.
        let has_options = self.field(0, 4) + self.field(13, 2) + self.field(31, 1) != 0;
        let sums_in_fp32 = kind != Kind::F16 || self.field(4, 2) == 1;
        let has_shape =
            rows == BLOCK_ROWS * cta_group && (8..=256).contains(&columns) && columns % (8 * cta_group) == 0;
        ensure!(has_shape && sums_in_fp32 && !has_options, "unknown instruction descriptor {:#x}", self.0);
        Ok(columns)
    }

    /// Describes one operand. `side` is 0 for A and 1 for B.
    fn operand(self, kind: Kind, side: usize, matrix: u64, scales: Option<u32>) -> Result<Operand> {
        let is_along_k = self.field(15 + side, 1) == 0;
        let float = match (kind, self.field(7 + 3 * side, 3)) {
            (Kind::F16, 0) => F16,
            (Kind::F16, 1) => BF16,
            (Kind::Mxf8f6f4, 0) => E4M3,
            (Kind::Mxf8f6f4, 1) => E5M2,
            (Kind::Mxf8f6f4, 5) | (Kind::Mxf4nvf4, 1) if is_along_k => E2M1,
            _ => return Err(format!("unknown format in the instruction descriptor {:#x}", self.0)),
        };
        let scales = scales.map(|address| {
            // CUTLASS keeps the index of the first scale byte in the address's top two bits, and does not
            // clear them. They are dropped here, because the descriptor has the same index.
            let (lane, column) = split(address & 0x3FFF_FFFF);
            let (first_byte, count) =
                (self.field([29, 4][side], 2), if kind == Kind::Mxf4nvf4 { 4 } else { 1 });
            ensure!(
                lane == 0 && first_byte % count == 0,
                "scales cannot start at byte {first_byte} of lane {lane}"
            );
            Ok(Scales { column, first_byte, count, format: [Scale::Ue4m3, Scale::Ue8m0][self.field(23, 1)] })
        });
        Ok(Operand {
            matrix: MatrixDescriptor::new(matrix)?,
            element: match (kind, float) {
                (Kind::Mxf8f6f4, E2M1) => Element::padded_e2m1(Padding::AfterSixteenCodes),
                _ => Element::new(float),
            },
            is_along_k,
            scales: scales.transpose()?,
        })
    }
}

impl Operand {
    /// Decodes the operand's first `count` rows from the shared memory of block `rank`, and appends their
    /// values to `all`.
    fn read(&self, machine: &mut Machine, rank: usize, count: usize, all: &mut Vec<f64>) -> Result<()> {
        let (k, size) = (self.element.k(), self.element.bits / 8);
        for row in 0..count {
            let mut bytes = [0; K_BYTES];
            for (index, piece) in bytes.chunks_mut(if self.is_along_k { 16 } else { size }).enumerate() {
                let address = match self.is_along_k {
                    true => self.matrix.along_k(rank, row, index),
                    false => self.matrix.along_rows(rank, row * size, index),
                };
                piece.copy_from_slice(machine.read(address, piece.len(), 1)?);
            }
            let first = all.len();
            all.resize(first + k, 0.);
            self.element.decode(&bytes, &mut all[first..]);
        }
        Ok(())
    }

    /// Multiplies each row by its scales, from a block's tensor memory.
    fn scale(&self, machine: &mut Machine, rank: usize, all: &mut [f64]) -> Result<()> {
        let Some(Scales { column, first_byte, count, format }) = self.scales else { return Ok(()) };
        for (row, values) in all.chunks_mut(self.element.k()).enumerate() {
            let bytes =
                machine.block(rank)?.tensor_memory.cells(row % 32, column + row / 32, 1)?[0].to_le_bytes();
            tensor_core::scale(values, count, bytes[first_byte..].iter().map(|&byte| format.decode(byte)));
        }
        Ok(())
    }
}

impl Multiply {
    /// Works out one block's rows of the result.
    fn run(&self, machine: &mut Machine, rank: usize, cta_group: usize) -> Result<()> {
        let ([a, b], mut rows, mut columns) = (&self.operands, Vec::new(), Vec::new());
        a.read(machine, rank, BLOCK_ROWS, &mut rows)?;
        for holder in blocks_of(rank, cta_group) {
            b.read(machine, holder, self.columns / cta_group, &mut columns)?;
        }
        a.scale(machine, rank, &mut rows)?;
        b.scale(machine, rank, &mut columns)?;
        let ((first_lane, first_column), k) = (split(self.result), a.element.k());
        for (index, row) in rows.chunks(k).enumerate() {
            let cells =
                machine.block(rank)?.tensor_memory.cells(first_lane + index, first_column, self.columns)?;
            for (cell, column) in cells.iter_mut().zip(columns.chunks(k)) {
                *cell = tensor_core::accumulate(if self.accumulates { *cell } else { 0 }, row, column);
            }
        }
        Ok(())
    }
}
