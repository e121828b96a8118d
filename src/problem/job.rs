//! One kernel's work, as the back ends take it. GEMMs go their own way, with a plan.

use super::adamw::AdamW;
use super::cast::{CastTarget, Partials, Typed};
use super::gemm::Gemm;
use super::layer::{Epilogue, Gather, GatherRows, RoundRows};
use super::layout::{Layout, Operand, Values};
use super::mxfp8_rows::Mxfp8Rows;
use super::refresh::{FindChanges, Fp8Copies, PackWeights};
use super::rmsnorm::RmsNorm;
use super::routing::{Combine, Sort, SumDots};
use super::view::Address;
use crate::format::{mxfp8, nvfp4};

// One lives on the stack for the length of a call.
#[allow(clippy::large_enum_variant)]
pub enum Job {
    QuantizeNvfp4 {
        values: Values,
        out: Operand,
        recipe: nvfp4::Recipe,
        scratch: Address,
        /// Whether a GPU may leave the tiles of scales past the last group unwritten. No GEMM uses them.
        skips_unused: bool,
    },
    /// The forms are along rows and along columns. Only a GPU gathers.
    QuantizeMxfp8 {
        values: Values,
        gather: Option<Gather>,
        forms: [Option<Operand>; 2],
        recipe: mxfp8::Recipe,
    },
    /// MXFP8's form along columns from that along rows. Only on Hopper.
    TransposeMxfp8 {
        values: Values,
        gather: Option<Gather>,
        forms: [Operand; 2],
    },
    /// Only weights have the form along `columns`.
    QuantizeFp8Block {
        values: Values,
        rows: Operand,
        columns: Option<Operand>,
    },
    /// The form along columns of weights whose form along rows has this `layout`. `only_if` is as in [`Values`].
    TransposeFp8Block {
        source: Operand,
        layout: Layout,
        out: Operand,
        only_if: Address,
    },
    Dequantize {
        source: Operand,
        values: Values,
    },
    /// Dequantizes activations without their global scales. Only on a GPU.
    Decode {
        source: Operand,
        values: Values,
    },
    /// Converts the codes of NVFP4 weights to the other layout. `layout` is the source's.
    Shuffle {
        source: Address,
        target: Address,
        layout: Layout,
    },
    ConvertMxfp8Rows {
        tensor: Mxfp8Rows,
        quantize: bool,
    },
    Sort {
        sort: Sort,
        scratch: Address,
    },
    Unsort(Sort),
    /// Only on a GPU, and only with a sort that needs no scratch memory.
    RoundRows {
        rows: RoundRows,
        sort: Option<Sort>,
    },
    GatherRows(GatherRows),
    /// Adds its low-rank product to the result that a GEMM has stored.
    AddLowRank(Gemm),
    /// The epilogue of a GEMM that has stored its result.
    Epilogue {
        epilogue: Epilogue,
        groups: usize,
        rows: usize,
        offsets: Address,
        result: Address,
    },
    Combine(Combine),
    SumDots(SumDots),
    Cast {
        source: Typed,
        target: CastTarget,
    },
    ReducePartials {
        partials: Partials,
        target: CastTarget,
    },
    RmsNorm(RmsNorm),
    AdamW(AdamW),
    FindChanges {
        job: FindChanges,
        scratch: Address,
    },
    PackWeights(PackWeights),
    RecastFp8Copies(Fp8Copies),
}
