//! Runs the quantizers and the sort, and allocates the scratch memory that they need.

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
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn sort(&self, sort: Sort) -> Result<()> {
        let mut memory = self.scratch();
        let scratch = memory.take::<u8>(self.queue.backend.sort_scratch_bytes(&sort))?;
        // SAFETY: the caller vouches for the sort's tensors, and the scratch memory has the size that the
        // back end asked for.
        unsafe { self.run(&Job::Sort { sort, scratch }) }
    }

    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn quantize_nvfp4(&self, values: Values, out: Operand, recipe: nvfp4::Recipe) -> Result<()> {
        let mut memory = self.scratch();
        let scratch = memory.take::<u8>(self.queue.backend.nvfp4_scratch_bytes(values.layout))?;
        // SAFETY: the caller vouches for `values` and `out`, and the scratch memory has the size that the
        // back end asked for.
        unsafe { self.run(&Job::QuantizeNvfp4 { values, out, recipe, scratch, skips_unused: false }) }
    }

    /// Quantizes a GEMM's operand to MXFP8: along its rows into `forms[0]`, and along its columns into
    /// `forms[1]`. Either form may be absent. `exact` must be that of the GEMM, since it decides whether
    /// spans are rebased to one scale (see docs/numerics.md).
    ///
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn quantize_mxfp8(
        &self,
        mut values: Values,
        mut gather: Option<Gather>,
        forms: [Option<Operand>; 2],
        exact: bool,
    ) -> Result<()> {
        let (backend, mut scratch) = (self.queue.backend, self.scratch());
        let recipe = mxfp8::Recipe { rebase: backend.gemm_rebase(exact), inf_is_nan: true };
        // SAFETY: the caller vouches for the arguments, and the gathered copy is allocated in the values'
        // shape.
        unsafe {
            // The CPU's quantizer cannot gather, so the rows are copied first.
            if let Some(gather) = gather.take_if(|_| matches!(backend, Backend::Cpu)) {
                let layout = Layout { format: Format::Bf16, ..values.layout };
                let (source, target) = (Operand::bf16(values.bf16), scratch.operand(layout)?);
                self.run(&Job::GatherRows(GatherRows {
                    gather: Some(gather),
                    interleaves: false,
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

    /// Quantizes activations along their rows, to the FP8 format that their layout names. `exact` is as in
    /// [`Self::quantize_mxfp8`].
    pub(super) unsafe fn quantize_to_fp8(&self, values: Values, out: Operand, exact: bool) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            match values.layout.format {
                Format::Fp8Block => self.run(&Job::QuantizeFp8Block { values, rows: out, columns: None }),
                _ => self.quantize_mxfp8(values, None, [Some(out), None], exact),
            }
        }
    }

    /// Takes `forms[0]`, which is MXFP8 along rows, and quantizes it again along columns into `forms[1]`.
    /// `values` gives the rows' layout and offsets, as they are after any gather.
    ///
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
    pub unsafe fn transpose_mxfp8(
        &self,
        mut values: Values,
        gather: Option<Gather>,
        forms: [Operand; 2],
    ) -> Result<()> {
        let (backend, mut scratch, [source, out]) = (self.queue.backend, self.scratch(), forms);
        // SAFETY: the caller vouches for the arguments, and the BF16 copy is allocated in the source's shape.
        unsafe {
            // Hopper has one kernel for this. The other back ends go through BF16.
            if backend.gemm_rebase(false) == mxfp8::Rebase::Always {
                return self.run(&Job::TransposeMxfp8 { values, gather, forms });
            }
            let Layout { rows, width, .. } = values.layout;
            if rows.total() == 0 {
                // There is nothing to dequantize, but the quantizer below still has to write the padding.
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

    /// Takes weights that are quantized along K, in `layout`, and quantizes them along N into `out`. Block
    /// FP8 stays block FP8, and every other format becomes MXFP8. A GPU converts four-bit weights in one pass, with no
    /// BF16 copy. `only_if` means the same as in [`Values`].
    ///
    /// # Safety
    /// Every address must meet the contract of [`crate::backend::Queue::run`].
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
                (Backend::Gpu(..), format) if format.codec().bits == 4 => {
                    values.packed = Some((source, format))
                }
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

    /// Quantizes the GEMM's A from BF16 to the format that the GEMM's shape names, and points `gemm.a` at the
    /// result. Also runs `sort`, if one is given. There are three cases.
    ///
    /// If the GEMM's kernel can quantize A itself, this function only sets `gemm.unquantized`. The caller
    /// must then keep the BF16 rows alive until the GEMM is enqueued.
    ///
    /// With few rows, one launch both sorts and quantizes. If the kernel reads BF16, that launch also decodes
    /// A, which saves a pass and changes no bit of the GEMM's result.
    ///
    /// Otherwise, the format's ordinary quantizer runs, and then the sort.
    pub(super) unsafe fn quantize_a(
        &self,
        gemm: &mut Gemm,
        recipe: nvfp4::Recipe,
        mut sort: Option<Sort>,
        scratch: &mut Scratch<H>,
    ) -> Result<()> {
        let backend = self.queue.backend;
        gemm.shape.a = backend.format_of_a(&gemm.shape);
        let ((layout, offsets), bf16) = (gemm.stored_a(), gemm.a.data);
        let plan = backend.plan(gemm, false)?;
        let (decodes, rows) = (plan.decodes_a, layout.rows.total());
        // SAFETY: the caller vouches for the GEMM and the sort, and A's layout gives its new tensors their
        // sizes.
        unsafe {
            if plan.fusion.quantizes_a {
                gemm.unquantized = Some(Unquantized { bf16, gather: gemm.gather.take(), recipe });
                gemm.a = scratch.operand(gemm.shape.layouts()[0])?;
                return sort.map_or(Ok(()), |sort| self.sort(sort));
            }
            // `RoundRows` lays out block scales as if all rows were one group. So it can serve only if the
            // GEMM needs no block scales, has no offsets, or can read scales in that layout.
            let keeps_scales = !decodes || layout.format == Format::Fp8Block;
            if backend.rounds_rows(&gemm.shape)
                && (!keeps_scales || offsets.is_null() || plan.fusion.reads_ungrouped_scales)
            {
                if let Some(sort) = sort.take_if(|sort| backend.sort_scratch_bytes(sort) > 0) {
                    self.sort(sort)?;
                }
                let layout = Layout { rows: Rows::Grouped { groups: 1, rows }, ..layout };
                let stored = match layout.format {
                    _ if decodes => Format::Bf16,
                    // Each span gets one FP32 scale, so the GEMM has nothing to rebase.
                    Format::Mxfp8 => Format::Fp8Block,
                    format => format,
                };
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
                    rows: RoundRows {
                        layout,
                        bf16,
                        out: gemm.a,
                        decodes,
                        triggers_early: gemm.is_settled,
                        recipe,
                    },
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
                Format::Mxfp8 | Format::Fp8Block | Format::InterleavedFp8 => {
                    self.quantize_to_fp8(values, gemm.a, gemm.shape.exact)?
                }
                other => {
                    return Err(Error::argument(
                        "recipe",
                        "name an activation format that has a quantizer",
                        format!("{other:?}"),
                    ));
                }
            }
            sort.map_or(Ok(()), |sort| self.sort(sort))
        }
    }
}
