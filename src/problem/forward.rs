//! The whole forward pass of an expert layer, where no gradient is wanted.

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
    /// Each one's `a` is the format that its rows are quantized to.
    pub gemms: [GemmShape; 2],
    pub epilogue: Epilogue,
    /// BF16, unless the tokens come quantized.
    pub x: Format,
}

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub shape: LayerShape,
    pub x: Operand,
    pub weights: [Operand; 2],
    /// Either may be null.
    pub biases: [Address; 2],
    pub lora: [Option<Lora>; 2],
    /// Their `tokens` are not known yet.
    pub adapters: Option<Adapters>,
    pub topk_ids: Address,
    pub topk_weights: Address,
    pub recipe: nvfp4::Recipe,
}

/// A projection's LoRA pair, which may hold several adapters side by side along its rank.
#[derive(Clone, Copy, Debug)]
pub struct Lora {
    /// `[E, rank, K]`.
    pub a: Address,
    /// `[E, N, rank]`.
    pub b: Address,
    /// The product by `a`, whose columns are the rank.
    pub shrink: GemmShape,
}

impl LayerShape {
    /// The product of a projection's input by LoRA's `a`, which is shared evenly among `adapters`.
    pub fn shrink(&self, projection: usize, a: &View, adapters: usize) -> Result<GemmShape> {
        if self.x != Format::Bf16 {
            return Err(Error::argument("x", "be in BF16 beside a LoRA pair", format!("{:?}", self.x)));
        }
        let [_, rank, _] = a.dims(&[DType::Bf16], "[E, r, K]")?;
        // The tensor cores take 16 values a step.
        check_extent(a, "r", rank, adapters.saturating_mul(16))?;
        Ok(GemmShape { a: Format::Bf16, b: Format::Bf16, columns: rank, ..self.gemms[projection] })
    }

    /// Each weight is `[E, K, N]`, with whether it is stored as its transpose. `rows` is the activations' format.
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
