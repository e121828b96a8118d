//! Lowers the forward pass of a whole layer, expert or dense, including the quantizers that come before its
//! GEMMs.

use half::bf16;

use super::pool::Pool;
use super::{Host, Lowering, Scratch};
use crate::error::Result;
use crate::format::{Format, nvfp4};
use crate::problem::{
    Adapters, Address, Combine, Epilogue, Gather, Gemm, Ids, Job, Layer, LayerShape, Lora, LowRank, Operand,
    Quantized, Slots, Sort, SortShape, TILE_COUNTERS,
};

impl<H: Host> Lowering<H> {
    /// Runs a GEMM whose A is still in BF16. A is first quantized to the format that the GEMM's shape names.
    ///
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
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

    /// Runs an expert layer's forward pass: the sort, the two GEMMs with their quantizers, and the combine.
    ///
    /// `out` allocates the BF16 result `[T, K]`, and returns its address. It is a callback so that it can be
    /// called last, after the large temporaries that are no longer needed have been freed. That lowers the
    /// peak memory.
    ///
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn layer(&self, layer: &Layer, out: impl FnOnce() -> Result<Address>) -> Result<()> {
        // SAFETY: the caller vouches for the layer.
        unsafe { Lowering { queue: self.queue, host: Pool::new(&self.host) }.layer_jobs(layer, out) }
    }

    unsafe fn layer_jobs(&self, layer: &Layer, out: impl FnOnce() -> Result<Address>) -> Result<()> {
        let Layer { shape, x, weights, biases, recipe, .. } = *layer;
        let (SortShape { tokens, top_k, experts, rows, .. }, width) = (shape.sort, shape.gemms[1].columns);
        // Each set of temporaries is freed as soon as the last job that reads it is enqueued.
        let [mut routing, mut first_input, mut second_input, mut quantized, mut routed] =
            [(); 5].map(|()| self.scratch());
        let skips_sort = layer.lora.iter().all(Option::is_none) && self.skips_sort(&shape)?;
        let ids = skips_sort.then_some(Ids { address: layer.topk_ids, wide: shape.sort.wide_ids });
        let sort = if ids.is_some() { None } else { Some(sort_in(&mut routing, layer)?) };
        let (offsets, positions) = sort.map(|sort| (sort.offsets, sort.positions)).unwrap_or_default();
        let counter = |gemm: usize| {
            sort.map(|sort| Address(sort.tile_counters.0 + gemm * size_of::<i32>())).unwrap_or_default()
        };

        // SAFETY: the caller vouches for the layer's tensors, and its shape gives every other tensor its
        // size.
        unsafe {
            let mut first =
                Gemm { ids, tile_counter: counter(0), ..Gemm::new(shape.gemms[0], offsets, [x, weights[0]]) };
            // Without a sort there is one token. A gather clamps its indices, so any integers select that
            // token, and the expert ids can serve as the indices.
            let sources = sort.map_or(layer.topk_ids, |sort| sort.tokens);
            let gather = Some(Gather { sources, rows: tokens, is_b: false });
            first.gather = gather;
            // Multiplies `input` by LoRA A. The product by LoRA B is left to the projection's own GEMM.
            let low_rank = |lora: Lora, input, gather, scratch: &mut Scratch<H>| {
                let rank = lora.shrink.columns;
                let inner = scratch.take::<bf16>(rows * rank)?;
                let shrink = Gemm::new(lora.shrink, offsets, [input, Operand::bf16(lora.a)]);
                self.gemm(Gemm { gather, out: inner, ..shrink }, false)?;
                let adapters = layer.adapters.map(|adapters| Adapters { tokens: sources, ..adapters });
                Result::Ok(LowRank { inner, outer: lora.b, rank, adapters })
            };
            // Until the sort ends, the GEMM can only guess that the first experts have rows. With fewer rows
            // than experts, most of them have none, and prefetching their weights would be wasted.
            first.prefetches_b = sort.is_some() && rows >= experts && weights[0].up.is_null();
            if shape.x != first.shape.a {
                // Each token is quantized once, before the gather.
                self.quantize_a(&mut first, recipe, sort, &mut first_input)?;
            } else if let Some(sort) = sort {
                self.sort(sort)?;
            }
            first.low_rank = layer.lora[0].map(|lora| low_rank(lora, x, gather, &mut routing)).transpose()?;
            let epilogue = Epilogue { bias: biases[0], ..shape.epilogue };
            let plan = self.queue.backend.plan(&Gemm { epilogue: Some(epilogue), ..first }, false)?;
            // The first GEMM's epilogue can write the second GEMM's A in FP8, unless the down projection's
            // LoRA needs the activation in BF16.
            let is_fused = plan.fusion.writes_fp8
                && matches!(shape.gemms[1].a, Format::Mxfp8 | Format::Fp8Block)
                && layer.lora[1].is_none();
            let mut second_shape = shape.gemms[1];
            let activated;
            first.epilogue = Some(if is_fused {
                second_shape.a = self.queue.backend.format_of_a(&second_shape);
                let layouts = epilogue.quantized_layouts(second_shape.a, experts, rows);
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

            let mut second = Gemm {
                ids,
                is_settled: true,
                tile_counter: counter(1),
                ..Gemm::new(second_shape, offsets, [activated, weights[1]])
            };
            second.low_rank =
                layer.lora[1].map(|lora| low_rank(lora, activated, None, &mut routing)).transpose()?;
            if second.shape.a != Format::Bf16 && !is_fused {
                self.quantize_a(&mut second, recipe, None, &mut quantized)?;
                // Free the BF16 activation, unless the GEMM is going to quantize it itself.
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
                is_settled: true,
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

    /// Whether the layer can run without sorting its slots. A single token's experts all differ, so a sort
    /// would group nothing. There are then no offsets, so every job must be able to read the expert ids
    /// instead.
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

/// Allocates the outputs of the layer's sort in `scratch`. The sort is not run here.
fn sort_in<H: Host>(scratch: &mut Scratch<H>, layer: &Layer) -> Result<Sort> {
    let shape = layer.shape.sort;
    let mut take = |count| scratch.take::<i32>(count);
    let (offsets, tokens, positions) = (take(shape.experts)?, take(shape.rows)?, take(shape.slots())?);
    let tile_counters = take(TILE_COUNTERS)?;
    Ok(Sort {
        offsets,
        tokens,
        positions,
        tile_counters,
        ..Sort::new(shape, layer.topk_ids, take(shape.rows)?)
    })
}
