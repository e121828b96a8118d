//! Launches the quantizers and dequantizers.

use std::ffi::c_void;

use super::abi::*;
use super::{plan, refresh};
use crate::error::Result;
use crate::format::{Format, mxfp8, nvfp4, shuffled};
use crate::problem::{Address, Gather, Layout, Mxfp8Rows, Operand, Rows, Values};

impl Launcher {
    pub(super) fn quantize_nvfp4(
        &self,
        values: &Values,
        out: Operand,
        recipe: nvfp4::Recipe,
        scratch: Address,
        skips_unused: bool,
    ) -> Result<()> {
        let (recipe, width, stream) = (PkRecipe::from(recipe), values.layout.width, self.stream);
        if let Rows::Grouped { groups, rows } = values.layout.rows {
            let plan::ActivationsPlan { log2_threads_per_row, runs } =
                plan::quantize_activations(groups, rows, width, self.multiprocessors);
            let mut tensor = PkActivations::new(values, out);
            // The kernel zeroes the scales from the last group's end up to `scale_rows`, so 0 makes it skip
            // them.
            if skips_unused {
                tensor.scale_rows = 0;
            }
            return launch!(pk_quantize_nvfp4_activations(
                &tensor,
                recipe,
                log2_threads_per_row,
                runs,
                stream
            ));
        }
        let (experts, rows) = values.layout.rows.stack();
        let plan::WeightsPlan { chunks_per_expert, lag } =
            plan::quantize_weights(experts, rows, width, self.multiprocessors);
        let (tensor, maxima) = (PkWeights::new(values, out), scratch.pointer::<PkExpertMaximum>());
        let grid = (refresh::BLOCKS_PER_SM * self.multiprocessors) as i32;
        launch!(pk_quantize_nvfp4_weights(&tensor, recipe, chunks_per_expert, lag, grid, maxima, stream))
    }

    pub(super) fn quantize_mxfp8(
        &self,
        values: &Values,
        gather: Option<Gather>,
        forms: [Option<Operand>; 2],
        recipe: mxfp8::Recipe,
    ) -> Result<()> {
        let values = as_squares(values);
        let (tensor, recipe) = (PkMxfp8Operand::new(&values, gather, forms), PkMxfp8Recipe::from(recipe));
        let grid = plan::mxfp8_operand_grid(values.layout, self.multiprocessors);
        launch!(pk_quantize_mxfp8_operand(&tensor, recipe, grid, self.stream))
    }

    pub(super) fn quantize_fp8_block(&self, values: &Values, forms: [Option<Operand>; 2]) -> Result<()> {
        let values = as_squares(values);
        let grid = plan::mxfp8_operand_grid(values.layout, self.multiprocessors);
        launch!(pk_quantize_fp8_block(&PkMxfp8Operand::new(&values, None, forms), grid, self.stream))
    }

    pub(super) fn quantize_mxfp4(&self, values: &Values, out: Operand) -> Result<()> {
        let tensor = PkMxfp8Operand::new(values, None, [Some(out), None]);
        let grid = plan::mxfp8_operand_grid(values.layout, self.multiprocessors);
        launch!(pk_quantize_mxfp4_weights(&tensor, grid, self.stream))
    }

    pub(super) fn transpose_mxfp8(
        &self,
        values: &Values,
        gather: Option<Gather>,
        forms: [Operand; 2],
    ) -> Result<()> {
        let grid = plan::mxfp8_operand_grid(values.layout, self.multiprocessors);
        launch!(pk_transpose_mxfp8_rows(
            &PkMxfp8Operand::new(values, gather, forms.map(Some)),
            grid,
            self.stream
        ))
    }

    pub(super) fn dequantize(&self, source: Operand, values: &Values) -> Result<()> {
        let (grid, format) =
            (plan::rows_grid(values.layout.rows.total(), self.multiprocessors), format(values.layout.format));
        match values.layout.rows {
            Rows::Grouped { rows: 0, .. } => Ok(()),
            Rows::Grouped { .. } => launch!(pk_dequantize_nvfp4_activations(
                &PkActivations::new(values, source),
                grid,
                self.stream
            )),
            _ => launch!(pk_dequantize_weights(&PkWeights::new(values, source), format, grid, self.stream)),
        }
    }

    pub(super) fn shuffle(&self, source: Address, target: Address, layout: Layout) -> Result<()> {
        let runs = layout.rows.total() * layout.row_bytes() / shuffled::RUN_BYTES;
        let grid = plan::rows_grid(runs.div_ceil(plan::WARP), self.multiprocessors);
        let undoes = layout.format == Format::ShuffledNvfp4;
        let [source, target] = [source, target].map(Address::pointer::<c_void>);
        launch!(pk_shuffle_codes(source, target, runs as i64, undoes, grid, self.stream))
    }

    pub(super) fn convert_rows(&self, tensor: &Mxfp8Rows, quantize: bool) -> Result<()> {
        let (grid, tensor) = (plan::mxfp8_rows_grid(tensor.shape), PkMxfp8Rows::from(tensor));
        match quantize {
            _ if grid == 0 => Ok(()),
            true => launch!(pk_quantize_mxfp8_rows(&tensor, grid, self.stream)),
            false => launch!(pk_dequantize_mxfp8_rows(&tensor, grid, self.stream)),
        }
    }

    pub(super) fn decode(&self, source: Operand, values: &Values) -> Result<()> {
        let grid = plan::rows_grid(values.layout.rows.total(), self.multiprocessors);
        launch!(pk_decode_activations(
            &PkActivations::new(values, source),
            format(values.layout.format),
            grid,
            self.stream
        ))
    }
}

/// Adapts `values` for the quantizers that work on squares of 128 × 128 values. Those kernels treat input
/// without offsets as a plain matrix, so grouped rows without offsets are described as one. The scales of a
/// plain matrix lie in the same places as those of a single group.
fn as_squares(values: &Values) -> Values {
    let mut values = *values;
    if let Rows::Grouped { rows, .. } = values.layout.rows
        && values.offsets.is_null()
    {
        values.layout.rows = Rows::Plain(rows);
    }
    values
}
