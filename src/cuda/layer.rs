//! Launches the kernels of the expert layer other than its GEMMs: the sort, the gather, the quantizer for few
//! rows, an epilogue that was not fused, and the combine.

use std::ffi::c_void;

use super::abi::*;
use super::plan;
use crate::error::Result;
use crate::format::activation::Activation;
use crate::problem::{
    Address, Combine, DOT_VALUES, Epilogue, Gather, GatherRows, NO_POSITION, RoundRows, Slots, Sort, SumDots,
    TILE_COUNTERS,
};

const _: () = assert!(DOT_VALUES == PK_DOT_VALUES as usize && NO_POSITION == PK_NO_POSITION);
const _: () = assert!(TILE_COUNTERS == PK_TILE_COUNTERS as usize);

impl Launcher {
    pub(super) fn sort(&self, sort: &Sort, scratch: Address) -> Result<()> {
        let plan::SortPlan { runs, run_slots, .. } = plan::sort(sort.shape);
        launch!(pk_sort_slots(&PkSort::from(sort), runs, run_slots, scratch.pointer::<i32>(), self.stream))
    }

    pub(super) fn unsort(&self, sort: &Sort) -> Result<()> {
        if sort.shape.slots() == 0 {
            return Ok(());
        }
        let grid = plan::items_grid(sort.shape.rows).clamp(1, self.multiprocessors as i32);
        launch!(pk_unsort_slots(&PkSort::from(sort), grid, self.stream))
    }

    pub(super) fn round_rows(&self, job: &RoundRows, sort: Option<&Sort>) -> Result<()> {
        let parameters = PkRoundRows {
            bf16: job.bf16.pointer(),
            out: job.out.into(),
            format: format(job.layout.format),
            decodes: job.decodes,
            triggers_early: job.triggers_early,
            recipe: job.recipe.into(),
            rows: job.layout.rows.total() as i32,
            width: job.layout.width as i32,
            log2_threads_per_row: plan::log2_rounding_threads(job.layout, self.multiprocessors),
        };
        let runs = sort.map_or(0, |sort| plan::sort(sort.shape).runs);
        launch!(pk_round_rows(&parameters, &sort.map(PkSort::from).unwrap_or_default(), runs, self.stream))
    }

    pub(super) fn gather_rows(&self, job: GatherRows) -> Result<()> {
        let GatherRows { gather, interleaves, source, target, offsets, layout } = job;
        let scale_rows = if layout.format.is_block_scaled() { layout.rows.scale_rows() } else { 0 };
        let rows = if target.data.is_null() { 0 } else { layout.rows.total() };
        let parameters = PkGatherRows {
            source: source.into(),
            gather: gather.map(Into::into).unwrap_or_default(),
            target: target.into(),
            groups: PkGroups::of(layout.rows, offsets),
            row_bytes: if rows == 0 { 0 } else { layout.row_bytes() as i32 },
            row_blocks: layout.row_blocks() as i32,
            interleaves,
        };
        match plan::gather_grid(rows, scale_rows, self.multiprocessors) {
            0 => Ok(()),
            grid => launch!(pk_gather_rows(&parameters, grid, self.stream)),
        }
    }

    pub(super) fn epilogue(
        &self,
        epilogue: Epilogue,
        groups: usize,
        rows: usize,
        offsets: Address,
        result: Address,
    ) -> Result<()> {
        let (epilogue, groups) = (PkEpilogue::from(epilogue), PkGroups::new(offsets, groups, rows));
        let runs = rows * (epilogue.width as usize).div_ceil(plan::WARP * plan::VECTOR_VALUES);
        match plan::rows_grid(runs, self.multiprocessors) {
            0 => Ok(()),
            grid => {
                launch!(pk_epilogue_rows(&epilogue, groups, result.pointer::<c_void>(), grid, self.stream))
            }
        }
    }

    pub(super) fn combine(&self, job: &Combine) -> Result<()> {
        let [rows, out] = [job.rows, job.out].map(Address::pointer::<c_void>);
        let (slots, weights) = (PkSlots::from(job.slots), job.weights.pointer::<f32>());
        match plan::items_grid(job.slots.tokens * job.slots.width / plan::VECTOR_VALUES) {
            0 => Ok(()),
            grid => launch!(pk_combine_rows(&slots, rows, weights, out, grid, self.stream)),
        }
    }

    pub(super) fn sum_dots(&self, job: &SumDots) -> Result<()> {
        let [dots, out] = [job.dots, job.out].map(Address::pointer::<f32>);
        let (slots, gradient) = (PkSlots::from(job.slots), job.gradient.pointer::<c_void>());
        match plan::items_grid(job.slots.tokens * job.slots.top_k * plan::WARP) {
            0 => Ok(()),
            grid => {
                launch!(pk_sum_dots(&slots, dots, job.dots_per_row as i32, gradient, out, grid, self.stream))
            }
        }
    }
}

impl From<Gather> for PkGather {
    fn from(gather: Gather) -> Self {
        Self { sources: gather.sources.pointer(), rows: gather.rows as i32 }
    }
}

impl From<Activation> for PkSwiGlu {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::ClampedSwiGlu { gate_limit, silu_limit, up_limit, slope, offset } => {
                Self { gate_limit, silu_limit, up_limit, slope, offset, ..Self::default() }
            }
            Activation::CappedSwiGlu { gate_limit, up_limit } => {
                let (inverse_gate_limit, inverse_up_limit) = (1. / gate_limit, 1. / up_limit);
                Self { gate_limit, up_limit, inverse_gate_limit, inverse_up_limit, ..Self::default() }
            }
            _ => Self::default(),
        }
    }
}

impl From<Epilogue> for PkEpilogue {
    fn from(epilogue: Epilogue) -> Self {
        let forward = Self {
            kind: match epilogue.quantized {
                Some(_) => PK_ACTIVATE_TO_FP8,
                None if epilogue.is_dense => PK_POINTWISE,
                None => PK_ACTIVATE,
            },
            quantized: epilogue.quantized.map_or_else(PkQuantized::default, |forms| PkQuantized {
                format: format(forms.layouts[0].format),
                rows: forms.rows.into(),
                out_columns: forms.columns[0].unwrap_or_default().into(),
                grad_hidden_columns: forms.columns[1].unwrap_or_default().into(),
                transposed_width: forms.layouts[0].transposed().width as i32,
            }),
            activation: match epilogue.activation {
                Activation::SwiGlu => PK_SWIGLU,
                Activation::ClampedSwiGlu { .. } => PK_SWIGLU_CLAMPED,
                Activation::CappedSwiGlu { .. } => PK_SWIGLU_CAPPED,
                Activation::GeGlu => PK_GEGLU,
                Activation::TanhGeGlu => PK_GEGLU_TANH,
                Activation::Relu2 => PK_RELU2,
                Activation::Identity => PK_IDENTITY,
                Activation::Gelu => PK_GELU,
                Activation::TanhGelu => PK_GELU_TANH,
            },
            swiglu: epilogue.activation.into(),
            width: epilogue.width as i32,
            bias: epilogue.bias.pointer(),
            out: epilogue.out.pointer(),
            bounded: epilogue.bounded.map_or_else(PkBounded::default, |bounded| PkBounded {
                bounds: bounded.bounds.pointer(),
                per_row: bounded.per_row,
                block_scales: bounded.block_scales.pointer(),
                global_scales: bounded.global_scales.pointer(),
                scale_rows: bounded.layout.rows.scale_rows() as i32,
            }),
            ..Self::default()
        };
        epilogue.backward.map_or(forward, |backward| Self {
            kind: if epilogue.quantized.is_some() { PK_DIFFERENTIATE_TO_MXFP8 } else { PK_DIFFERENTIATE },
            hidden: backward.hidden.pointer(),
            used: backward.used.pointer(),
            row_weights: backward.row_weights.pointer(),
            grad_hidden: backward.grad_hidden.pointer(),
            dots: backward.dots.pointer(),
            ..forward
        })
    }
}

impl From<&Sort> for PkSort {
    fn from(sort: &Sort) -> Self {
        let shape = sort.shape;
        Self {
            ids: PkIds { data: sort.ids.pointer(), wide: shape.wide_ids },
            slot_count: shape.slots() as i32,
            top_k: shape.top_k as i32,
            experts: shape.experts as i32,
            alignment: shape.alignment.rows as i32,
            rows: shape.rows as i32,
            block_rows: shape.alignment.block_rows as i32,
            slots: sort.slots.pointer(),
            tokens: sort.tokens.pointer(),
            positions: sort.positions.pointer(),
            offsets: sort.offsets.pointer(),
            block_experts: sort.block_experts.pointer(),
            used_rows: sort.used_rows.pointer(),
            tile_counters: sort.tile_counters.pointer(),
        }
    }
}

impl From<Slots> for PkSlots {
    fn from(slots: Slots) -> Self {
        Self {
            positions: slots.positions.pointer(),
            tokens: slots.tokens as i32,
            top_k: slots.top_k as i32,
            width: slots.width as i32,
            groups: PkGroups::new(slots.offsets, slots.groups, slots.rows),
            bias: slots.bias.pointer(),
            ids: slots.ids.map(Into::into).unwrap_or_default(),
            is_settled: slots.is_settled,
        }
    }
}
