//! The jobs that a back end can run. A job is one kernel's work. GEMMs are not jobs, because they need a
//! plan: they go through `Queue::multiply`.
//!
//! A "form" of a matrix is the matrix quantized along one axis. In the form along rows, each block of values
//! that share a scale lies within a row. In the form along columns, each block lies within a column, and the
//! codes are stored transposed.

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

// The variants' sizes do not matter, since a job lives on the stack, and only for the length of a call.
#[allow(clippy::large_enum_variant)]
pub enum Job {
    QuantizeNvfp4 {
        values: Values,
        out: Operand,
        recipe: nvfp4::Recipe,
        scratch: Address,
        /// Whether a GPU may leave the tiles of scales past the last group unwritten. No GEMM uses those
        /// tiles.
        skips_unused: bool,
    },
    /// Writes the form along rows to `forms[0]` and the form along columns to `forms[1]`. Either may be
    /// absent. Only a GPU takes a `gather`, or a layout in interleaved FP8.
    QuantizeMxfp8 {
        values: Values,
        gather: Option<Gather>,
        forms: [Option<Operand>; 2],
        recipe: mxfp8::Recipe,
    },
    /// Makes MXFP8's form along columns, `forms[1]`, from its form along rows, `forms[0]`. Only Hopper runs
    /// this job.
    TransposeMxfp8 {
        values: Values,
        gather: Option<Gather>,
        forms: [Operand; 2],
    },
    /// Quantizes weights to MXFP4.
    QuantizeMxfp4 {
        values: Values,
        out: Operand,
    },
    /// Quantizes to block FP8. Only weights have a form along `columns`.
    QuantizeFp8Block {
        values: Values,
        rows: Operand,
        columns: Option<Operand>,
    },
    /// Makes the form along columns of block FP8 weights from their form along rows. `layout` describes the
    /// source, and `only_if` means the same as in [`Values`].
    TransposeFp8Block {
        source: Operand,
        layout: Layout,
        out: Operand,
        only_if: Address,
    },
    /// Writes `source` in BF16 to `values.bf16`, with all of its scales applied.
    Dequantize {
        source: Operand,
        values: Values,
    },
    /// Writes rows in BF16 as each code times its block scale, which loses no bits. NVFP4 values come out 128
    /// times too small (`kDecodeShortfall` in csrc/common/nvfp4.cuh). The GEMM makes up that factor when it
    /// applies the global scales. Only a GPU runs this job.
    Decode {
        source: Operand,
        values: Values,
    },
    /// Converts the codes of NVFP4 weights from the standard layout to the shuffled one, or back. `layout`
    /// describes the source. docs/rollouts.md defines the shuffled layout.
    Shuffle {
        source: Address,
        target: Address,
        layout: Layout,
    },
    /// Quantizes to MXFP8 with row-major scales, or dequantizes from it if `quantize` is false.
    ConvertMxfp8Rows {
        tensor: Mxfp8Rows,
        quantize: bool,
    },
    Sort {
        sort: Sort,
        scratch: Address,
    },
    /// Recovers each slot's expert id from the results of `moe_align`.
    Unsort(Sort),
    /// Quantizes a GEMM's A, and runs any `sort` in the same launch. Only a GPU runs this job, and the sort
    /// must be one that needs no scratch memory.
    RoundRows {
        rows: RoundRows,
        sort: Option<Sort>,
    },
    GatherRows(GatherRows),
    /// Adds the GEMM's low-rank product to the result that the GEMM has already stored.
    AddLowRank(Gemm),
    /// Applies an epilogue that a GEMM did not fuse, to the `result` that the GEMM has stored.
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
