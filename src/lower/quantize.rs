//! The quantizers and the sort, with their scratch memory.

use half::bf16;

use super::{Host, Lowering, Scratch};
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::format::{Format, mxfp8, nvfp4};
use crate::problem::{
    Address, Gather, GatherRows, Gemm, Job, Layout, Operand, RoundRows, Rows, Sort, Unquantized, Values,
};

impl<H: Host> Lowering<H> {
    /// # Safety
    /// See the module.
    pub unsafe fn sort(&self, sort: Sort) -> Result<()> {
        let mut memory = self.scratch();
        let scratch = memory.take::<u8>(self.queue.backend.sort_scratch_bytes(&sort))?;
        // SAFETY: the caller vouches for all but the scratch memory, which has the back end's size.
        unsafe { self.run(&Job::Sort { sort, scratch }) }
    }

    /// # Safety
    /// See the module.
    pub unsafe fn quantize_nvfp4(&self, values: Values, out: Operand, recipe: nvfp4::Recipe) -> Result<()> {
        let mut memory = self.scratch();
        let scratch = memory.take::<u8>(self.queue.backend.nvfp4_scratch_bytes(values.layout))?;
        // SAFETY: as in `sort`.
        unsafe { self.run(&Job::QuantizeNvfp4 { values, out, recipe, scratch, skips_unused: false }) }
    }

    /// Quantizes a GEMM's operand into its forms along rows and along columns, whichever are given.
    ///
    /// # Safety
    /// See the module.
    pub unsafe fn quantize_mxfp8(
        &self,
        mut values: Values,
        mut gather: Option<Gather>,
        forms: [Option<Operand>; 2],
        exact: bool,
    ) -> Result<()> {
        let (backend, mut scratch) = (self.queue.backend, self.scratch());
        let recipe = mxfp8::Recipe { rebase: backend.gemm_rebase(exact), inf_is_nan: true };
        // SAFETY: the caller vouches for all but the gathered copy, which has the values' shape.
        unsafe {
            if let Some(gather) = gather.take_if(|_| matches!(backend, Backend::Cpu)) {
                let layout = Layout { format: Format::Bf16, ..values.layout };
                let (source, target) = (Operand::bf16(values.bf16), scratch.operand(layout)?);
                self.run(&Job::GatherRows(GatherRows {
                    gather,
                    source,
                    target,
                    offsets: values.offsets,
                    layout,
                }))?;
                values.bf16 = target.data;
            }
            self.run(&Job::QuantizeMxfp8 { values, gather, forms, recipe })
        }
    }

    /// MXFP8 rows to their form along columns. `values` gives their layout and offsets, after any gather.
    ///
    /// # Safety
    /// See the module.
    pub unsafe fn transpose_mxfp8(
        &self,
        mut values: Values,
        gather: Option<Gather>,
        forms: [Operand; 2],
    ) -> Result<()> {
        let (backend, mut scratch, [source, out]) = (self.queue.backend, self.scratch(), forms);
        // SAFETY: the caller vouches for all but the decoded copy, which has the source's shape.
        unsafe {
            if backend.gemm_rebase(false) == mxfp8::Rebase::Always {
                return self.run(&Job::TransposeMxfp8 { values, gather, forms });
            }
            let Layout { rows, width, .. } = values.layout;
            if rows.total() == 0 {
                // Only padding is left to write.
            } else if let Some(gather) = gather {
                let stored = Layout { rows: Rows::Plain(gather.rows), ..values.layout };
                values.bf16 = self.dequantize_weights(source, stored, &mut scratch)?;
            } else {
                values.bf16 = scratch.take::<bf16>(rows.total() * width)?;
                self.run(&match backend {
                    Backend::Cpu => Job::Dequantize { source, values },
                    Backend::Gpu(..) => Job::Decode { source, values },
                })?;
            }
            self.quantize_mxfp8(values, gather, [None, Some(out)], false)
        }
    }

    /// Quantized weights of this layout, to their form along columns: in MXFP8, unless they are in block FP8. A GPU
    /// takes NVFP4 there in one pass.
    /// `only_if` is as in [`Values`].
    ///
    /// # Safety
    /// See the module.
    pub unsafe fn requantize_weights(
        &self,
        source: Operand,
        layout: Layout,
        out: Operand,
        recipe: mxfp8::Recipe,
        only_if: Address,
    ) -> Result<()> {
        let (mut scratch, null) = (self.scratch(), Address::default());
        let mut values = Values { only_if, ..Values::new(layout, null, null) };
        // SAFETY: the caller vouches for both operands, and `scratch` outlives the quantizer.
        unsafe {
            match (self.queue.backend, layout.format) {
                (_, Format::Fp8Block) => {
                    return self.run(&Job::TransposeFp8Block { source, layout, out, only_if });
                }
                (Backend::Gpu(..), Format::Nvfp4) => values.packed = source,
                _ => {
                    values.bf16 = scratch.take::<bf16>(layout.rows.total() * layout.width)?;
                    self.run(&Job::Dequantize { source, values })?;
                }
            }
            values.layout.format = Format::Mxfp8;
            self.run(&Job::QuantizeMxfp8 { values, gather: None, forms: [None, Some(out)], recipe })
        }
    }

    pub(super) unsafe fn dequantize_weights(
        &self,
        source: Operand,
        layout: Layout,
        scratch: &mut Scratch<H>,
    ) -> Result<Address> {
        let bf16 = scratch.take::<bf16>(layout.rows.total() * layout.width)?;
        let values = Values::new(layout, Address::default(), bf16);
        // SAFETY: the caller vouches for the source, whose layout gave the target its size.
        unsafe { self.run(&Job::Dequantize { source, values }) }.map(|()| bf16)
    }

    /// Quantizes A, which is in BF16, to the format that the GEMM's shape names. It also runs any `sort`.
    /// Where that is left to the GEMM, the BF16 rows have to outlive it.
    ///
    /// With few rows, one launch does the sort too, and writes A as the GEMM's kernel reads it: already decoded, if
    /// that is how. The GEMM's bits are the same either way.
    pub(super) unsafe fn quantize_a(
        &self,
        gemm: &mut Gemm,
        recipe: nvfp4::Recipe,
        mut sort: Option<Sort>,
        scratch: &mut Scratch<H>,
    ) -> Result<()> {
        let (backend, (layout, offsets), bf16) = (self.queue.backend, gemm.stored_a(), gemm.a.data);
        let plan = backend.plan(gemm, false)?;
        let (decodes, rows) = (plan.decodes_a, layout.rows.total());
        // SAFETY: the caller vouches for the GEMM and the sort, and A's layout gives its new tensors their sizes.
        unsafe {
            if plan.fusion.quantizes_a {
                gemm.unquantized = Some(Unquantized { bf16, gather: gemm.gather.take(), recipe });
                gemm.a = scratch.operand(gemm.shape.layouts()[0])?;
                return sort.map_or(Ok(()), |sort| self.sort(sort));
            }
            // RoundRows lays out block scales for one group only.
            let keeps_scales = !decodes || layout.format == Format::Fp8Block;
            if backend.rounds_rows(&gemm.shape)
                && (!keeps_scales || offsets.is_null() || plan.fusion.reads_ungrouped_scales)
            {
                if let Some(sort) = sort.take_if(|sort| backend.sort_scratch_bytes(sort) > 0) {
                    self.sort(sort)?;
                }
                let layout = Layout { rows: Rows::Grouped { groups: 1, rows }, ..layout };
                let stored = if decodes { Format::Bf16 } else { layout.format };
                gemm.a = Operand {
                    data: scratch.take::<u8>(rows * stored.bytes(layout.width))?,
                    block_scales: scratch.take::<u8>(if keeps_scales {
                        layout.block_scale_bytes()
                    } else {
                        0
                    })?,
                    global_scales: scratch.take::<f32>(layout.global_scale_count())?,
                    ..Operand::default()
                };
                (gemm.shape.a, gemm.ungrouped_scales) = (stored, true);
                return self.run(&Job::RoundRows {
                    rows: RoundRows { layout, bf16, out: gemm.a, decodes, recipe },
                    sort,
                });
            }
            gemm.a = scratch.operand(layout)?;
            let values = Values::new(layout, offsets, bf16);
            match layout.format {
                _ if rows == 0 => {}
                Format::Nvfp4 => self.run(&Job::QuantizeNvfp4 {
                    values,
                    out: gemm.a,
                    recipe,
                    scratch: Address::default(),
                    skips_unused: true,
                })?,
                Format::Mxfp8 => self.quantize_mxfp8(values, None, [Some(gemm.a), None], gemm.shape.exact)?,
                Format::Fp8Block => {
                    self.run(&Job::QuantizeFp8Block { values, rows: gemm.a, columns: None })?
                }
                other => {
                    return Err(Error::argument("recipe", "have a quantizer", format!("{other:?}")));
                }
            }
            sort.map_or(Ok(()), |sort| self.sort(sort))
        }
    }
}
