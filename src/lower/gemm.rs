//! Runs a GEMM, with a separate job for each step that the GEMM's kernel does not fuse. The steps come in
//! this order:
//!
//! ```text
//! convert B -> gather or interleave A -> decode A -> GEMM -> reduce the partials -> add low rank -> epilogue -> quantize
//! ```

use half::bf16;

use super::{Host, Lowering, Scratch};
use crate::error::Result;
use crate::format::Format;
use crate::format::float::Float;
use crate::format::scale_layout::TILE_ROWS;
use crate::problem::{
    Address, CastTarget, GatherRows, Gemm, GemmShape, Job, Layout, Operand, Partials, Quantized, Rows, Typed,
    Values,
};

impl<H: Host> Lowering<H> {
    /// Runs `gemm`. With `may_split`, the plan may cut K into pieces (see [`crate::backend::Backend::plan`]),
    /// and the GEMM must then have no `partials` of the caller's.
    ///
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn gemm(&self, mut gemm: Gemm, may_split: bool) -> Result<()> {
        let (queue, mut scratch) = (self.queue, self.scratch());
        let count = gemm.shape.total_out_rows() * gemm.shape.columns;
        // SAFETY: the caller vouches for the GEMM, and the GEMM's shape gives each new tensor its size.
        unsafe {
            let stored_b = gemm.b.data;
            if queue.backend.dequantizes_b(&gemm.shape) {
                let bf16 = self.dequantize_weights(gemm.b, gemm.shape.layouts()[1], &mut scratch)?;
                (gemm.shape.b, gemm.b) = (Format::Bf16, Operand::bf16(bf16));
            }
            if queue.backend.unshuffles_b(&gemm.shape) {
                let layout = gemm.shape.layouts()[1];
                let target = scratch.take::<u8>(layout.rows.total() * layout.row_bytes())?;
                self.run(&Job::Shuffle { source: gemm.b.data, target, layout })?;
                (gemm.shape.b, gemm.b.data) = (Format::Nvfp4, target);
            }
            if queue.backend.decodes_b(&gemm) {
                self.decode_b(&mut gemm, &mut scratch)?;
            }
            // A converted B is written by the job just before the GEMM.
            gemm.is_settled &= gemm.b.data == stored_b;
            if queue.backend.format_of_a(&gemm.shape) != gemm.shape.a {
                let layout = Layout { format: Format::InterleavedFp8, ..gemm.shape.layouts()[0] };
                let (source, gather, offsets) = (gemm.a, gemm.gather.take(), gemm.offsets);
                (gemm.shape.a, gemm.a) = (layout.format, scratch.operand(layout)?);
                let job = GatherRows { gather, interleaves: true, source, target: gemm.a, layout, offsets };
                self.run(&Job::GatherRows(job))?;
            }
            let plan = queue.backend.plan(&gemm, may_split)?;
            if !plan.fusion.writes_fp8
                && let Some(epilogue) = &mut gemm.epilogue
                && let Some(forms) = epilogue.quantized.take()
            {
                return self.gemm_then_quantize(gemm, forms);
            }
            if !plan.fusion.gathers_scales {
                self.gather_operand(&mut gemm, !plan.fusion.gathers_data, &mut scratch)?;
            }
            if plan.decodes_a {
                self.decode_a(&mut gemm, &mut scratch)?;
            }
            let low_rank = gemm.low_rank.take_if(|pair| {
                !plan.fusion.adds_low_rank || (pair.adapters.is_some() && !plan.fusion.picks_adapters)
            });
            let epilogue = gemm.epilogue.take_if(|_| !plan.fusion.has_epilogue || low_rank.is_some());
            if epilogue.is_some() && gemm.out.is_null() {
                gemm.out = scratch.take::<bf16>(count)?;
            }
            if plan.splits > 1 {
                gemm.partials = scratch.take::<f32>(plan.splits * count)?;
            }
            let workspace = scratch.take::<u8>(plan.scratch_bytes)?;
            self.host.unlocked(|| queue.multiply(&gemm, plan, workspace))?;
            if plan.splits > 1 {
                let partials = Partials { partials: gemm.partials, splits: plan.splits, addend: None };
                self.run(&Job::ReducePartials { partials, target: CastTarget::bf16(gemm.out, count) })?;
            }
            if low_rank.is_some() {
                self.run(&Job::AddLowRank(Gemm { low_rank, ..gemm }))?;
            }
            let Gemm { shape: GemmShape { groups, rows, .. }, offsets, out: result, .. } = gemm;
            epilogue.map_or(Ok(()), |epilogue| {
                self.run(&Job::Epilogue { epilogue, groups, rows, offsets, result })
            })
        }
    }

    /// Runs a GEMM whose kernel cannot write the quantized `forms` of its epilogue's outputs. The epilogue
    /// writes BF16 instead, and a quantizer follows.
    unsafe fn gemm_then_quantize(&self, mut gemm: Gemm, forms: Quantized) -> Result<()> {
        let (mut scratch, offsets) = (self.scratch(), gemm.offsets);
        let mut jobs = Vec::new();
        let mut take = |side: usize, rows| {
            let layout = forms.layouts[side];
            let bf16 = scratch.take::<bf16>(layout.rows.total() * layout.width)?;
            jobs.push((Values::new(layout, offsets, bf16), [rows, forms.columns[side]]));
            Result::Ok(bf16)
        };
        if let Some(epilogue) = &mut gemm.epilogue {
            epilogue.out = take(0, epilogue.backward.is_none().then_some(forms.rows))?;
            if let Some(backward) = &mut epilogue.backward {
                backward.grad_hidden = take(1, Some(forms.rows))?;
            }
        }
        // SAFETY: the caller vouches for the GEMM and the forms, whose layouts gave the BF16 outputs their
        // sizes.
        unsafe {
            self.gemm(gemm, false)?;
            jobs.into_iter().try_for_each(|(values, forms)| match forms {
                [Some(rows), None] => self.quantize_to_fp8(values, rows, gemm.shape.exact),
                _ => self.quantize_mxfp8(values, None, forms, gemm.shape.exact),
            })
        }
    }

    /// Runs a plain FP8 GEMM, adds `addend` times its factor, and writes the sum in the target's type.
    ///
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn gemm_into(
        &self,
        gemm: Gemm,
        target: CastTarget,
        addend: Option<(Typed, f32)>,
    ) -> Result<()> {
        // As in BLAS, the addend is not read when beta is zero, so a NaN in it has no effect.
        let addend = addend.filter(|&(_, beta)| beta != 0.);
        let is_bare = addend.is_none() && target.scale.is_null() && target.amax.is_null();
        let mut scratch = self.scratch();
        // SAFETY: the caller vouches for the GEMM and the target, whose size the partials have.
        unsafe {
            if is_bare && target.values.float == Float::Bf16 {
                return self.gemm(Gemm { out: target.values.address, ..gemm }, false);
            }
            let partials = scratch.take::<f32>(target.count)?;
            self.gemm(Gemm { partials, ..gemm }, false)?;
            self.run(&Job::ReducePartials { partials: Partials { partials, splits: 1, addend }, target })
        }
    }

    /// Copies the gathered operand's scales into the order of the routed rows, and its data too if
    /// `with_data`.
    unsafe fn gather_operand(
        &self,
        gemm: &mut Gemm,
        with_data: bool,
        scratch: &mut Scratch<H>,
    ) -> Result<()> {
        let Some(gather) = gemm.gather else { return Ok(()) };
        let layout = gemm.shape.layouts()[usize::from(gather.is_b)];
        let operand = if gather.is_b { &mut gemm.b } else { &mut gemm.a };
        let mut target = if with_data { scratch.operand(layout)? } else { scratch.scales(layout)? };
        if layout.format == Format::Bf16 && !operand.global_scales.is_null() {
            target.global_scales = scratch.take::<f32>(layout.rows.total())?;
        }
        let job = GatherRows {
            gather: Some(gather),
            interleaves: false,
            source: *operand,
            target,
            offsets: gemm.offsets,
            layout,
        };
        // SAFETY: the caller vouches for the source, and the layout gave the target its sizes.
        unsafe { self.run(&Job::GatherRows(job)) }?;
        // A kernel that gathers the data gathers the global scales too.
        *operand = if with_data { target } else { Operand { block_scales: target.block_scales, ..*operand } };
        gemm.gather.take_if(|_| with_data);
        Ok(())
    }

    /// Replaces four-bit weights with a BF16 copy. NVFP4's is as [`Job::Decode`] writes it, and its global
    /// scales stay, for the GEMM's epilogue.
    unsafe fn decode_b(&self, gemm: &mut Gemm, scratch: &mut Scratch<H>) -> Result<()> {
        let layout = gemm.shape.layouts()[1];
        if layout.format == Format::Mxfp4 {
            // SAFETY: the caller vouches for B.
            let bf16 = unsafe { self.dequantize_weights(gemm.b, layout, scratch) }?;
            (gemm.shape.b, gemm.b) = (Format::Bf16, Operand::bf16(bf16));
            return Ok(());
        }
        let (experts, total) = (layout.rows.stack().0, layout.rows.total());
        let decoded = scratch.take::<bf16>(total * layout.width)?;
        // A `Decode` job reads one matrix. All the experts count as one matrix only if no padding lies
        // between their scales, and their rows fit an `i32`. Otherwise each expert gets a job.
        let is_one_matrix = gemm.shape.columns.is_multiple_of(TILE_ROWS) && i32::try_from(total).is_ok();
        let matrices = if is_one_matrix { 1 } else { experts };
        let matrix = Layout { rows: Rows::Grouped { groups: 1, rows: total / matrices }, ..layout };
        for index in 0..matrices {
            let part = |tensor: Address, bytes: usize| Address(tensor.0 + bytes / matrices * index);
            let source = Operand {
                data: part(gemm.b.data, total * layout.row_bytes()),
                block_scales: part(gemm.b.block_scales, layout.block_scale_bytes()),
                ..Operand::default()
            };
            let target = part(decoded, total * layout.width * size_of::<bf16>());
            // SAFETY: the caller vouches for B, whose layout gave the copy its size, and each part lies
            // inside its tensor.
            unsafe {
                self.run(&Job::Decode { source, values: Values::new(matrix, Address::default(), target) })
            }?;
        }
        (gemm.shape.b, gemm.b.data, gemm.b.block_scales) = (Format::Bf16, decoded, Address::default());
        Ok(())
    }

    /// Replaces A with a BF16 copy, which loses no bits (see [`Job::Decode`]). The global scales stay, for
    /// the GEMM's epilogue, and so do block FP8's block scales.
    unsafe fn decode_a(&self, gemm: &mut Gemm, scratch: &mut Scratch<H>) -> Result<()> {
        let ((layout, offsets), source) = (gemm.stored_a(), gemm.a);
        let count = layout.rows.total() * layout.width;
        let values = Values::new(layout, offsets, scratch.take::<bf16>(count)?);
        let cast = |float| Job::Cast {
            source: Typed { address: source.data, float },
            target: CastTarget::bf16(values.bf16, count),
        };
        let job = match (layout.format, layout.rows) {
            (Format::E4m3 | Format::Fp8Block, _) => cast(Float::E4m3),
            (Format::E5m2, _) => cast(Float::E5m2),
            (_, Rows::Grouped { .. }) => Job::Decode { source, values },
            // A weight gradient's operand has no groups, and no global scales to leave out.
            _ => Job::Dequantize { source, values },
        };
        (gemm.shape.a, gemm.a.data) = (Format::Bf16, values.bf16);
        if layout.format != Format::Fp8Block {
            gemm.a.block_scales = Address::default();
        }
        // SAFETY: the caller vouches for A, whose layout gave the target its size.
        if count == 0 { Ok(()) } else { unsafe { self.run(&job) } }
    }
}
