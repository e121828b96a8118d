//! Whole layers, with the quantizers before their GEMMs.

use half::bf16;

use super::pool::Pool;
use super::{Host, Lowering, Scratch};
use crate::error::Result;
use crate::format::{Format, nvfp4};
use crate::problem::{
    Adapters, Address, Combine, Epilogue, Gather, Gemm, Ids, Job, Layer, LayerShape, Lora, LowRank, Operand,
    Quantized, Slots, Sort, SortShape,
};

impl<H: Host> Lowering<H> {
    /// A GEMM whose A is in BF16, and is first quantized to the format that its shape names.
    ///
    /// # Safety
    /// See the module.
    pub unsafe fn quantize_and_multiply(
        &self,
        mut gemm: Gemm,
        recipe: nvfp4::Recipe,
        may_split: bool,
    ) -> Result<()> {
        let mut scratch = self.scratch();
        // SAFETY: the caller vouches for the GEMM, and `scratch` holds its new A.
        unsafe {
            self.quantize_a(&mut gemm, recipe, None, &mut scratch)?;
            self.gemm(gemm, may_split)
        }
    }

    /// An expert layer's forward pass. Each large tensor is freed before the next is made, so `out` is asked for
    /// last. It gives `[T, K]` in BF16.
    ///
    /// # Safety
    /// See the module.
    pub unsafe fn layer(&self, layer: &Layer, out: impl FnOnce() -> Result<Address>) -> Result<()> {
        // SAFETY: the caller vouches for the layer.
        unsafe { Lowering { queue: self.queue, host: Pool::new(&self.host) }.layer_jobs(layer, out) }
    }

    unsafe fn layer_jobs(&self, layer: &Layer, out: impl FnOnce() -> Result<Address>) -> Result<()> {
        let Layer { shape, x, weights, biases, recipe, .. } = *layer;
        let (SortShape { tokens, top_k, experts, rows, .. }, width) = (shape.sort, shape.gemms[1].columns);
        let [mut routing, mut first_input, mut second_input, mut quantized, mut routed] =
            [(); 5].map(|()| self.scratch());
        let skips_sort = layer.lora.iter().all(Option::is_none) && self.skips_sort(&shape)?;
        let ids = skips_sort.then_some(Ids { address: layer.topk_ids, wide: shape.sort.wide_ids });
        let sort = if ids.is_some() { None } else { Some(sort_in(&mut routing, layer)?) };
        let (offsets, positions) = sort.map(|sort| (sort.offsets, sort.positions)).unwrap_or_default();

        // SAFETY: the caller vouches for the layer's tensors, and its shape gives every other tensor its size.
        unsafe {
            let next = Some((weights[1], shape.gemms[1].layouts()[1]));
            let mut first = Gemm { ids, next, ..Gemm::new(shape.gemms[0], offsets, [x, weights[0]]) };
            // A gather clamps its sources, so with one token any will do.
            let sources = sort.map_or(layer.topk_ids, |sort| sort.tokens);
            let gather = Some(Gather { sources, rows: tokens, is_b: false });
            first.gather = gather;
            let low_rank = |lora: Lora, input, gather, scratch: &mut Scratch<H>| {
                let rank = lora.shrink.columns;
                let inner = scratch.take::<bf16>(rows * rank)?;
                let shrink = Gemm::new(lora.shrink, offsets, [input, Operand::bf16(lora.a)]);
                self.gemm(Gemm { gather, out: inner, ..shrink }, false)?;
                let adapters = layer.adapters.map(|adapters| Adapters { tokens: sources, ..adapters });
                Result::Ok(LowRank { inner, outer: lora.b, rank, adapters })
            };
            // With fewer rows, most of the first experts have none.
            first.starts_early = sort.is_some() && rows >= experts && weights[0].up.is_null();
            if shape.x != first.shape.a {
                // Each token is quantized once, before the gather.
                self.quantize_a(&mut first, recipe, sort, &mut first_input)?;
            } else if let Some(sort) = sort {
                self.sort(sort)?;
            }
            first.low_rank = layer.lora[0].map(|lora| low_rank(lora, x, gather, &mut routing)).transpose()?;
            let epilogue = Epilogue { bias: biases[0], ..shape.epilogue };
            let plan = self.queue.backend.plan(&Gemm { epilogue: Some(epilogue), ..first }, false)?;
            let is_fused = plan.fusion.writes_fp8
                && matches!(shape.gemms[1].a, Format::Mxfp8 | Format::Fp8Block)
                && layer.lora[1].is_none();
            let activated;
            first.epilogue = Some(if is_fused {
                let layouts = epilogue.quantized_layouts(shape.gemms[1].a, experts, rows);
                activated = second_input.operand(layouts[0])?;
                Epilogue {
                    quantized: Some(Quantized { layouts, rows: activated, columns: [None; 2] }),
                    ..epilogue
                }
            } else {
                activated = Operand::bf16(second_input.take::<bf16>(rows * epilogue.width)?);
                Epilogue { out: activated.data, ..epilogue }
            });
            self.gemm(first, false)?;
            drop(first_input);

            let mut second = Gemm { ids, ..Gemm::new(shape.gemms[1], offsets, [activated, weights[1]]) };
            second.low_rank =
                layer.lora[1].map(|lora| low_rank(lora, activated, None, &mut routing)).transpose()?;
            if second.shape.a != Format::Bf16 && !is_fused {
                self.quantize_a(&mut second, recipe, None, &mut quantized)?;
                if second.unquantized.is_none() {
                    second_input = self.scratch();
                }
            }
            second.out = routed.take::<bf16>(rows * width)?;
            self.gemm(second, false)?;
            drop((second_input, quantized));

            let slots = Slots {
                tokens,
                top_k,
                groups: experts,
                rows,
                width,
                positions,
                offsets,
                ids,
                bias: biases[1],
            };
            self.run(&Job::Combine(Combine {
                slots,
                rows: second.out,
                weights: layer.topk_weights,
                out: out()?,
            }))
        }
    }

    /// One token's experts all differ, so a sort would group nothing. Each job then has to do without offsets.
    fn skips_sort(&self, shape: &LayerShape) -> Result<bool> {
        let backend = self.queue.backend;
        if shape.sort.tokens != 1 || !backend.rounds_rows(&shape.gemms[1]) {
            return Ok(false);
        }
        let [first, second] =
            shape.gemms.map(|shape| Gemm::new(shape, Default::default(), Default::default()));
        let first = backend.plan(&Gemm { epilogue: Some(shape.epilogue), ..first }, false)?.fusion;
        Ok(first.reads_ids && first.has_epilogue && backend.plan(&second, false)?.fusion.reads_ids)
    }
}

fn sort_in<H: Host>(scratch: &mut Scratch<H>, layer: &Layer) -> Result<Sort> {
    let shape = layer.shape.sort;
    let mut take = |count| scratch.take::<i32>(count);
    let (offsets, tokens, positions) = (take(shape.experts)?, take(shape.rows)?, take(shape.slots())?);
    Ok(Sort { offsets, tokens, positions, ..Sort::new(shape, layer.topk_ids, take(shape.rows)?) })
}
