//! Describes and checks the whole forward pass of an expert layer, for calls that need no gradient. Each
//! array of two has the gate-up projection first, and the down projection second.

use super::gemm::{Adapters, GemmShape};
use super::layer::Epilogue;
use super::layout::{Operand, OperandViews, Rows, check_extent, check_packed_extent};
use super::routing::{Alignment, SortShape};
use super::view::{Address, View};
use crate::error::{Error, Result};
use crate::format::activation::Activation;
use crate::format::{DType, Format, nvfp4};

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerShape {
    pub sort: SortShape,
    /// In each GEMM, `a` is the format that the activations are quantized to.
    pub gemms: [GemmShape; 2],
    pub epilogue: Epilogue,
    /// The format of the input. It is BF16 unless the caller has already quantized the tokens.
    pub x: Format,
}

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub shape: LayerShape,
    pub x: Operand,
    pub weights: [Operand; 2],
    /// Either bias may be null.
    pub biases: [Address; 2],
    pub lora: [Option<Lora>; 2],
    /// Each token's choice among several LoRA adapters. The `tokens` field is still null, because the sort
    /// has yet to produce it.
    pub adapters: Option<Adapters>,
    pub topk_ids: Address,
    pub topk_weights: Address,
    /// How to quantize the activations, if their format is NVFP4.
    pub recipe: nvfp4::Recipe,
}

/// One projection's LoRA A and B. They may hold several adapters side by side along the rank.
#[derive(Clone, Copy, Debug)]
pub struct Lora {
    /// `[E, rank, K]`.
    pub a: Address,
    /// `[E, N, rank]`.
    pub b: Address,
    /// The GEMM that multiplies the projection's input by LoRA A. Its result has `rank` columns.
    pub shrink: GemmShape,
}

impl LayerShape {
    /// Checks LoRA A, and returns the shape of the GEMM that multiplies the input of `projection` by it. The
    /// rank is divided evenly among `adapters` adapters.
    pub fn shrink(&self, projection: usize, a: &View, adapters: usize) -> Result<GemmShape> {
        if self.x != Format::Bf16 {
            return Err(Error::argument("x", "be in BF16 when LoRA is used", format!("{:?}", self.x)));
        }
        let [_, rank, _] = a.dims(&[DType::Bf16], "[E, r, K]")?;
        // Each adapter's rank must be a multiple of 16, because one tensor-core instruction sums 16 values.
        check_extent(a, "r", rank, adapters.saturating_mul(16))?;
        Ok(GemmShape { a: Format::Bf16, b: Format::Bf16, columns: rank, ..self.gemms[projection] })
    }

    /// Checks a layer's tensors against one another. Each weight has the shape `[E, K, N]`, and comes with a
    /// flag that says whether it lies in memory as `[E, N, K]`. `rows` is the format that the activations are
    /// quantized to.
    pub fn new(
        x: &OperandViews,
        [(gate_up, first_k_major), (down, second_k_major)]: [(OperandViews, bool); 2],
        topk_ids: &View,
        activation: Activation,
        rows: Format,
        exact: bool,
    ) -> Result<Self> {
        let ([tokens, elements], [experts, _, _]) = (x.dims("[T, K]")?, gate_up.dims("[E, K, N]")?);
        let sort = SortShape::of_ids(topk_ids, experts as i64, Alignment::NONE)?;
        topk_ids.check_shape(&[tokens, sort.top_k])?;
        x.data.check_beside(&[gate_up.data, down.data, topk_ids])?;
        let k = x.layout(Rows::Grouped { groups: 1, rows: tokens }, x.width(elements)?)?.width;
        let first = GemmShape::of_weights([experts, sort.rows, k], &gate_up, first_k_major, exact)?;
        let epilogue = Epilogue::activating(activation, first.columns)?;
        check_packed_extent(x.data, k)?;
        check_packed_extent(down.data, epilogue.width)?;
        let second =
            GemmShape::of_weights([experts, sort.rows, epilogue.width], &down, second_k_major, exact)?;
        if second.columns != k {
            return Err(down.data.wrong_shape(format!("have N = {k}, the width of {}", x.data.name)));
        }
        let first = first.with_a(if x.format == Format::Bf16 { rows } else { x.format })?;
        Ok(Self { sort, gemms: [first, second.with_a(rows)?], epilogue, x: x.format })
    }
}
