//! Holds the generated bindings to csrc/abi.h, and converts checked problems into that header's structs. The
//! casts to `i32` lose nothing, because the `problem` module limits every size.

pub use generated::*;

use crate::format::float::Float;
use crate::format::nvfp4::{Arithmetic, Recipe, Scales};
use crate::format::{Format, mxfp8};
use crate::problem::{
    ALIGNMENT, Address, Gather, Gemm, Ids, Layout, MAX_GROUPS, Mxfp8Rows, Operand, Product, Rows, Typed,
    Values,
};

#[allow(dead_code, non_camel_case_types, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}

const _: () = assert!(MAX_GROUPS == PK_MAX_GROUPS as usize);

/// Enqueues kernels on one stream. Its methods are safe to call although they pass raw addresses to the GPU.
/// That is sound because only the unsafe functions `cuda::run` and `cuda::multiply` create a `Launcher`, and
/// their callers vouch for every tensor.
pub(super) struct Launcher {
    pub multiprocessors: usize,
    pub stream: *mut std::ffi::c_void,
}

/// Calls one of csrc/abi.h's launchers, and turns its status into a `Result`. The build script sets a `cfg`
/// for each launcher that it compiled, and calling any other launcher gives an error.
macro_rules! launch {
    ($launcher:ident($($argument:expr),*)) => {{
        #[cfg($launcher)]
        // SAFETY: whoever made the `Launcher` vouches for the tensors, and the plan fits their shapes.
        let result = $crate::cuda::abi::check(stringify!($launcher), unsafe { $crate::cuda::abi::$launcher($($argument),*) });
        #[cfg(not($launcher))]
        let result = {
            let _ = ($($argument),*);
            Err($crate::error::Error::system(stringify!($launcher), "it is not in this build"))
        };
        result
    }};
}
pub(super) use launch;

#[cfg(pk_error_string)]
pub fn check(launcher: &'static str, status: i32) -> crate::error::Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the runtime returns a static C string for any status.
    let cause = unsafe { std::ffi::CStr::from_ptr(pk_error_string(status)) };
    Err(crate::error::Error::system(launcher, format!("CUDA error {status}, {}", cause.to_string_lossy())))
}

impl From<Recipe> for PkRecipe {
    fn from(recipe: Recipe) -> Self {
        let (scales, squares) = match recipe.scales {
            Scales::Plain => (PK_PLAIN_SCALES, false),
            Scales::FourOverSix { squares, .. } => (PK_FOUR_OVER_SIX, squares),
            Scales::Search { rounds: false } => (PK_SCALE_SEARCH, true),
            Scales::Search { rounds: true } => (PK_ROUNDED_SCALE_SEARCH, true),
        };
        let arithmetic = match recipe.arithmetic {
            Arithmetic::FlashInfer => PK_FLASHINFER,
            Arithmetic::FlashInferExact => PK_FLASHINFER_EXACT,
            Arithmetic::Prime => PK_PRIME,
        };
        let (range, inf_is_nan) = (recipe.range(), recipe.inf_is_nan);
        Self { arithmetic, scales, range, inverse_range: range.recip(), squares, inf_is_nan }
    }
}

impl From<Operand> for PkOperand {
    fn from(operand: Operand) -> Self {
        Self {
            data: operand.data.pointer(),
            block_scales: operand.block_scales.pointer(),
            global_scales: operand.global_scales.pointer(),
            per_row_global_scales: operand.per_row_global_scales,
        }
    }
}

impl PkGroups {
    pub fn new(offsets: Address, groups: usize, rows: usize) -> Self {
        Self { ends: offsets.pointer(), count: groups as i32, rows: rows as i32 }
    }

    pub fn of(rows: Rows, offsets: Address) -> Self {
        match rows {
            Rows::Grouped { groups, rows } => Self::new(offsets, groups, rows),
            other => Self::new(Address::default(), other.stack().0, other.stack().1),
        }
    }
}

pub fn format(format: Format) -> PkFormat {
    match format {
        Format::Bf16 => PK_BF16,
        Format::Nvfp4 => PK_NVFP4,
        Format::ShuffledNvfp4 => PK_SHUFFLED_NVFP4,
        Format::RoundedNvfp4 => PK_ROUNDED_NVFP4,
        Format::Mxfp4 => PK_MXFP4,
        Format::Mxfp8 => PK_MXFP8,
        Format::InterleavedFp8 => PK_INTERLEAVED_FP8,
        Format::Fp8Block => PK_FP8_BLOCK,
        Format::E4m3 => PK_E4M3,
        Format::E5m2 => PK_E5M2,
    }
}

pub fn float(float: Float) -> PkFloat {
    match float {
        Float::Bf16 => PK_FLOAT_BF16,
        Float::F16 => PK_FLOAT_FP16,
        Float::F32 => PK_FLOAT_FP32,
        Float::E4m3 => PK_FLOAT_E4M3,
        Float::E5m2 => PK_FLOAT_E5M2,
    }
}

impl From<Typed> for PkValues {
    fn from(tensor: Typed) -> Self {
        Self { data: tensor.address.pointer(), type_: float(tensor.float) }
    }
}

impl PkActivations {
    pub fn new(values: &Values, packed: Operand) -> Self {
        Self {
            bf16: values.bf16.pointer(),
            packed: packed.into(),
            groups: PkGroups::of(values.layout.rows, values.offsets),
            width: values.layout.width as i32,
            scale_rows: values.layout.rows.scale_rows() as i32,
        }
    }
}

impl PkWeights {
    pub fn new(values: &Values, packed: Operand) -> Self {
        let (experts, rows) = values.layout.rows.stack();
        Self {
            bf16: values.bf16.pointer(),
            up: values.up.pointer(),
            packed: packed.into(),
            experts: experts as i32,
            rows: rows as i32,
            width: values.layout.width as i32,
            shuffles: values.layout.format == Format::ShuffledNvfp4,
            only_if: values.only_if.pointer(),
        }
    }
}

impl PkMxfp8Operand {
    pub fn new(values: &Values, gather: Option<Gather>, forms: [Option<Operand>; 2]) -> Self {
        let [along_rows, along_columns] = forms.map(|form| form.unwrap_or_default().into());
        let (packed, packed_format) = values.packed.unwrap_or((Operand::default(), Format::Bf16));
        Self {
            bf16: values.bf16.pointer(),
            up: values.up.pointer(),
            packed: packed.into(),
            packed_format: format(packed_format),
            are_weights: matches!(values.layout.rows, Rows::Experts { .. }),
            gather: gather.map(Into::into).unwrap_or_default(),
            along_rows,
            along_columns,
            interleaves: values.layout.format == Format::InterleavedFp8,
            groups: PkGroups::of(values.layout.rows, values.offsets),
            width: values.layout.width as i32,
            scale_rows: values.layout.rows.scale_rows() as i32,
            transposed_width: values.layout.transposed().padded_width() as i32,
            only_if: values.only_if.pointer(),
        }
    }
}

impl From<mxfp8::Recipe> for PkMxfp8Recipe {
    fn from(mxfp8::Recipe { rebase, inf_is_nan }: mxfp8::Recipe) -> Self {
        let rebase = match rebase {
            mxfp8::Rebase::Never => PK_REBASE_NEVER,
            mxfp8::Rebase::Lossless => PK_REBASE_LOSSLESS,
            mxfp8::Rebase::Always => PK_REBASE_ALWAYS,
        };
        Self { rebase, inf_is_nan }
    }
}

impl From<&Mxfp8Rows> for PkMxfp8Rows {
    fn from(tensor: &Mxfp8Rows) -> Self {
        Self {
            values: tensor.values.pointer(),
            value_type: float(tensor.shape.float),
            codes: tensor.codes.pointer(),
            scales: tensor.scales.pointer(),
            blocks: tensor.shape.blocks() as i64,
        }
    }
}

impl From<Ids> for PkIds {
    fn from(ids: Ids) -> Self {
        Self { data: ids.address.pointer(), wide: ids.wide }
    }
}

impl PkWeightParts {
    /// Cuts each expert's weights into parts that a narrow GEMM can prefetch into L2.
    fn new(weights: Operand, layout: Layout) -> Self {
        // `PARTS` parts of `PART_BYTES` are about 8 MB, which is about what Hopper's memory can deliver
        // while the sort runs.
        const PARTS: i32 = 160;
        const PART_BYTES: usize = 48 << 10;
        let (experts, rows) = layout.rows.stack();
        let expert_parts = (rows * layout.row_bytes()).div_ceil(PART_BYTES);
        let tensor = |data: Address, bytes: usize| PkExpertBytes {
            data: data.pointer(),
            bytes: bytes as i64,
            part_bytes: bytes.div_ceil(expert_parts).next_multiple_of(ALIGNMENT) as i32,
        };
        let tensors = [
            tensor(weights.data, rows * layout.row_bytes()),
            tensor(weights.block_scales, layout.block_scale_bytes() / experts),
        ];
        Self { tensors, expert_parts: expert_parts as i32, parts: PARTS }
    }
}

impl From<&Gemm> for PkGemm {
    fn from(gemm: &Gemm) -> Self {
        let (product, k) = match gemm.shape.product {
            Product::Forward { k } => (PK_FORWARD, k),
            Product::InputGradient { k } => (PK_INPUT_GRADIENT, k),
            Product::WeightGradient { .. } => (PK_WEIGHT_GRADIENT, 0),
            Product::TransposedWeightGradient { .. } => {
                (PK_TRANSPOSED_WEIGHT_GRADIENT, gemm.shape.layouts()[0].width)
            }
        };
        let store_partials = PkEpilogue { kind: PK_STORE_PARTIALS, ..Default::default() };
        Self {
            format: format(gemm.shape.b),
            a_format: format(gemm.shape.a),
            product,
            a: gemm.a.into(),
            b: gemm.b.into(),
            out: gemm.out.pointer(),
            groups: PkGroups::new(gemm.offsets, gemm.shape.groups, gemm.shape.rows),
            rows_per_group: gemm.shape.rows_per_group().unwrap_or(0) as i32,
            columns: gemm.shape.columns as i32,
            k: k as i32,
            gather: gemm.gather.map(Into::into).unwrap_or_default(),
            gathers_b: gemm.gather.is_some_and(|gather| gather.is_b),
            epilogue: if gemm.partials.is_null() {
                gemm.epilogue.map(Into::into).unwrap_or_default()
            } else {
                store_partials
            },
            partials: gemm.partials.pointer(),
            split_k: k as i32,
            in_halves: gemm.in_halves,
            tile_counter: std::ptr::null_mut(),
            ungrouped_scales: gemm.ungrouped_scales,
            ids: gemm.ids.map(Into::into).unwrap_or_default(),
            is_settled: gemm.is_settled,
            prefetched: match gemm.prefetches_b {
                true => PkWeightParts::new(gemm.b, gemm.shape.layouts()[1]),
                false => PkWeightParts::default(),
            },
            alpha: gemm.alpha,
            bias: gemm.bias.map(Into::into).unwrap_or_default(),
            low_rank: gemm.low_rank.map_or_else(Default::default, |pair| PkLowRank {
                inner: pair.inner.pointer(),
                outer: pair.outer.pointer(),
                rank: pair.rank as i32,
                adapters: pair.adapters.map_or(PkAdapters { count: 1, ..Default::default() }, |adapters| {
                    PkAdapters {
                        ids: adapters.ids.into(),
                        tokens: adapters.tokens.pointer(),
                        count: adapters.count as i32,
                    }
                }),
            }),
        }
    }
}
