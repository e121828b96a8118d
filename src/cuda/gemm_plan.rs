//! Which kernel runs a GEMM, and on what grid, from shapes alone: the offsets stay on the device.

use super::abi::*;
use crate::problem::{GemmShape, Layout, Precision, Product};
use crate::registry::GpuPath;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmKernel {
    Portable,
    Hopper,
    Cutlass { narrow: bool },
    BlockScaledMma,
}

impl GemmKernel {
    pub fn choose(shape: &GemmShape, path: GpuPath) -> Self {
        let is_packed = shape.precision != Precision::Bf16;
        let few_rows = matches!(shape.product, Product::Forward { .. })
            && shape.rows <= shape.groups * PK_SM100_NARROW_ROWS as usize;
        match path {
            GpuPath::Sm90 => Self::Hopper,
            GpuPath::Sm100 if !is_packed => Self::Cutlass { narrow: false },
            GpuPath::Sm100 | GpuPath::Sm110 if is_packed && scales_suit_cutlass(shape) => {
                Self::Cutlass { narrow: few_rows }
            }
            GpuPath::Sm120 if is_packed => Self::BlockScaledMma,
            _ => Self::Portable,
        }
    }

    pub fn grid(self, shape: &GemmShape, multiprocessors: usize) -> i32 {
        let cluster = PK_SM90_CLUSTER as usize;
        (match self {
            Self::Portable | Self::BlockScaledMma => most_tiles(shape, PK_MMA_TILE_ROWS, PK_MMA_TILE_COLUMNS),
            Self::Hopper => {
                most_tiles(shape, PK_SM90_TILE_ROWS, PK_SM90_TILE_COLUMNS * PK_SM90_CLUSTER)
                    .min(multiprocessors / cluster)
                    * cluster
            }
            Self::Cutlass { .. } => multiprocessors,
        }) as i32
    }

    /// For BF16 tensor cores the left operand is decoded once, into scratch memory, and not again in each tile
    /// of columns.
    pub fn decoded_left(self, shape: &GemmShape) -> Option<Layout> {
        let [left, _] = shape.packed_layouts()?;
        (self == Self::Portable || (self == Self::Hopper && shape.precision != Precision::Mxfp8))
            .then_some(left)
    }

    pub fn scratch_bytes(self, shape: &GemmShape, multiprocessors: usize) -> usize {
        if let Self::Cutlass { .. } = self {
            return PK_SM100_ARGUMENT_BYTES as usize
                + PK_SM100_BYTES_PER_MULTIPROCESSOR as usize * multiprocessors;
        }
        self.decoded_left(shape)
            .map_or(0, |layout| layout.rows.total() * layout.width * size_of::<half::bf16>())
    }
}

/// CUTLASS counts the scales of one matrix in 32 bits.
fn scales_suit_cutlass(shape: &GemmShape) -> bool {
    let bytes =
        |layout: Layout| layout.block_scales_shape().iter().product::<usize>() / layout.rows.stack().0;
    shape.packed_layouts().into_iter().flatten().all(|layout| i32::try_from(bytes(layout)).is_ok())
}

/// The most tiles that any offsets can give.
fn most_tiles(shape: &GemmShape, tile_rows: u32, tile_columns: u32) -> usize {
    let row_tiles = match shape.product {
        Product::WeightGradient { out_rows } => shape.groups * out_rows.div_ceil(tile_rows as usize),
        _ => {
            // A group's first row opens a tile, and each further tile takes a whole tile of rows to open.
            let opened = shape.groups.min(shape.rows);
            opened + (shape.rows - opened) / tile_rows as usize
        }
    };
    row_tiles * shape.columns.div_ceil(tile_columns as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forward(groups: usize, rows: usize, columns: usize) -> GemmShape {
        GemmShape {
            precision: Precision::Bf16,
            product: Product::Forward { depth: 64 },
            groups,
            rows,
            columns,
        }
    }

    #[test]
    fn the_tile_bound_is_the_worst_split_of_the_rows() {
        for rows in 1..40usize {
            let splits = (0..=rows).flat_map(|a| (0..=rows - a).map(move |b| [a, b, rows - a - b]));
            let worst = splits.map(|sizes| sizes.iter().map(|size| size.div_ceil(8)).sum()).max();
            assert_eq!(Some(most_tiles(&forward(3, rows, 8), 8, 8)), worst);
        }
    }

    #[test]
    fn a_persistent_grid_is_whole_clusters_that_fit_the_gpu() {
        assert_eq!(GemmKernel::Hopper.grid(&forward(128, 1 << 17, 2048), 113), 112);
        assert_eq!(GemmKernel::Hopper.grid(&forward(128, 1, 8), 132), 2);
    }

    #[test]
    fn blackwell_takes_packed_operands_as_they_are() {
        use GemmKernel::{BlockScaledMma, Cutlass, Portable};
        let kernels = |shape| {
            [GpuPath::Sm100, GpuPath::Sm110, GpuPath::Sm120].map(|path| GemmKernel::choose(&shape, path))
        };
        let (narrow, wide) = (Cutlass { narrow: true }, Cutlass { narrow: false });
        assert_eq!(kernels(forward(128, 8, 2048)), [wide, Portable, Portable]);
        for precision in [Precision::Nvfp4, Precision::Mxfp8, Precision::ExactMxfp8] {
            let with_rows = |rows| GemmShape { precision, ..forward(128, rows, 2048) };
            assert_eq!(kernels(with_rows(8)), [narrow, narrow, BlockScaledMma]);
            assert_eq!(kernels(with_rows(1 << 17)), [wide, wide, BlockScaledMma]);
            assert_eq!(kernels(with_rows(1 << 30)), [Portable, Portable, BlockScaledMma]);
            assert!([wide, BlockScaledMma].iter().all(|kernel| kernel.decoded_left(&with_rows(8)).is_none()));
        }
    }
}
