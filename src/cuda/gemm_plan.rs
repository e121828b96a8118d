//! Which kernel runs a GEMM, and on what grid, from shapes alone: the offsets stay on the device.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::abi::*;
use super::device::Size;
use super::narrow::{NarrowPlan, has_few_rows};
use super::plan::{MOST_HELD_VALUES, WARP, most_tiles};
use crate::error::Result;
use crate::format::scale_layout::TILE_ROWS;
use crate::format::{Format, mxfp8};
use crate::problem::{Epilogue, Gemm, GemmShape, Layout, Product};
use crate::registry::GpuPath;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmKernel {
    Portable,
    /// For few columns.
    Thin,
    Hopper,
    Narrow {
        plan: NarrowPlan,
        on_hopper: bool,
    },
    Cutlass {
        tile_rows: u32,
    },
    /// Hopper's kernel on `mma.sync`.
    Sm120,
}

/// The most multiprocessors that a persistent wide kernel takes.
static CAP: AtomicUsize = AtomicUsize::new(usize::MAX);

/// It changes only grids, and so no bit.
pub fn cap_multiprocessors(count: Option<usize>) {
    CAP.store(count.map_or(usize::MAX, |count| count.max(PK_SM90_CLUSTER as usize)), Ordering::Relaxed);
}

pub(super) fn capped(multiprocessors: usize) -> usize {
    multiprocessors.min(CAP.load(Ordering::Relaxed))
}

/// What a GEMM's kernel does itself. The rest takes jobs of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fusion {
    /// Whether it can take [`Gemm::unquantized`].
    pub quantizes_a: bool,
    pub gathers_data: bool,
    pub gathers_scales: bool,
    pub adds_low_rank: bool,
    pub has_epilogue: bool,
    pub writes_mxfp8: bool,
    /// Whether it can take [`Gemm::ids`].
    pub reads_ids: bool,
}

impl GemmKernel {
    pub fn choose(shape: &GemmShape, path: GpuPath, size: Size, may_split: bool) -> Result<Self> {
        let is_packed = shape.a.is_block_scaled();
        let wide = match path {
            GpuPath::Sm90 => Self::Hopper,
            // Blackwell's own kernels write no partials.
            _ if may_split && split_rows(shape).is_some() => Self::Portable,
            GpuPath::Sm100 | GpuPath::Sm110
                if shape.b == Format::Bf16 || (is_packed && scales_suit_cutlass(shape)) =>
            {
                Self::Cutlass { tile_rows: cutlass_tile_rows(shape) }
            }
            GpuPath::Sm120 if is_packed || shape.b == Format::Bf16 => Self::Sm120,
            _ => Self::Portable,
        };
        // These sum in another order, so none may give way to a narrow kernel.
        if matches!(wide, Self::Cutlass { .. }) || (wide == Self::Sm120 && is_packed) {
            return Ok(wide);
        }
        let on_hopper = wide == Self::Hopper;
        let narrow = NarrowPlan::choose(shape, on_hopper, size, may_split)?;
        let is_forward = matches!(shape.product, Product::Forward { .. });
        let is_thin = is_forward && shape.b == Format::Bf16 && shape.columns <= PK_THIN_COLUMNS as usize;
        Ok(narrow.map_or(if is_thin { Self::Thin } else { wide }, |plan| Self::Narrow { plan, on_hopper }))
    }

    pub fn splits(self, shape: &GemmShape, may_split: bool) -> usize {
        match self {
            Self::Narrow { plan, .. } => plan.splits,
            _ => split_rows(shape).filter(|_| may_split).map_or(1, |rows| shape.rows.div_ceil(rows)),
        }
    }

    pub fn grid(self, shape: &GemmShape, multiprocessors: usize) -> i32 {
        let cluster = PK_SM90_CLUSTER as usize;
        (match self {
            Self::Portable | Self::Thin => most_tiles(shape, PK_MMA_TILE_ROWS, PK_MMA_TILE_COLUMNS),
            Self::Sm120 => most_tiles(shape, PK_SM120_TILE_ROWS, PK_SM90_TILE_COLUMNS).min(multiprocessors),
            Self::Hopper => most_cluster_tiles(shape).min(multiprocessors / cluster) * cluster,
            Self::Narrow { plan, .. } => plan.blocks,
            Self::Cutlass { .. } => multiprocessors,
        }) as i32
    }

    /// The BF16 tensor cores get A decoded once, by a pass of its own, and not again for each tile of columns.
    pub fn decodes_a(self, shape: &GemmShape) -> bool {
        shape.a != Format::Bf16 && !self.multiplies_codes(shape)
    }

    fn multiplies_codes(self, shape: &GemmShape) -> bool {
        match self {
            Self::Portable | Self::Thin | Self::Narrow { on_hopper: false, .. } => false,
            Self::Hopper | Self::Narrow { .. } => shape.suits_fp8_cores(),
            Self::Cutlass { .. } | Self::Sm120 => shape.a != Format::Bf16,
        }
    }

    pub fn fusion(self, gemm: &Gemm) -> Fusion {
        let shape = &gemm.shape;
        let is_narrow = match self {
            Self::Narrow { plan, .. } if plan.splits > 1 => return Fusion::default(),
            Self::Cutlass { .. } => {
                let is_rollout = shape.a == Format::Nvfp4 && shape.rows > 0 && has_few_rows(shape);
                let quantizes_a = is_rollout && shape.layouts()[0].width <= MOST_HELD_VALUES;
                return Fusion { quantizes_a, ..Fusion::default() };
            }
            _ => matches!(self, Self::Narrow { .. }),
        };
        let is_wide_fp8 = self == Self::Hopper && shape.suits_fp8_cores();
        let adds_low_rank = !is_narrow && !is_wide_fp8 && self != Self::Thin;
        let has_epilogue = (adds_low_rank || gemm.low_rank.is_none())
            && gemm.epilogue.is_some_and(|epilogue| self.has_epilogue(shape, &epilogue));
        let writes_mxfp8 = has_epilogue
            && is_wide_fp8
            && gemm.epilogue.is_some_and(|epilogue| {
                epilogue.activation.is_gated()
                    && epilogue.width.is_multiple_of(mxfp8::SPAN)
                    && epilogue.bias.is_null()
                    && epilogue.backward.is_none_or(|backward| backward.used.is_null())
            });
        let gathers_data = match self {
            Self::Hopper => gathers_in_loads(shape),
            Self::Portable => shape.rows_per_group().is_none(),
            _ => true,
        };
        Fusion {
            quantizes_a: false,
            gathers_data,
            // TMA loads scales in whole tiles.
            gathers_scales: is_narrow || (gathers_data && !self.multiplies_codes(shape)),
            adds_low_rank,
            has_epilogue,
            writes_mxfp8,
            // A lane reads each id, and the grid has a tile for each row.
            reads_ids: is_narrow && shape.rows <= shape.groups.min(WARP),
        }
    }

    fn has_epilogue(self, shape: &GemmShape, epilogue: &Epilogue) -> bool {
        let is_forward = matches!(shape.product, Product::Forward { .. });
        // A tile has the same columns of both halves of a gated activation.
        let pairs_halves =
            |columns: u32| !epilogue.activation.is_gated() || epilogue.width.is_multiple_of(columns as usize);
        match (self, epilogue.backward) {
            (Self::Narrow { plan, .. }, None) => pairs_halves(plan.tile.columns / 2),
            (Self::Narrow { .. } | Self::Thin | Self::Cutlass { .. }, _) => false,
            (Self::Portable, None) => is_forward && !epilogue.activation.is_of_dense_layer(),
            (_, None) => is_forward && pairs_halves(PK_SM90_BOX),
            // In FP8, the input gradient is a forward product by the transposed weights.
            (_, Some(_)) => !is_forward || (shape.a == Format::Mxfp8 && self.multiplies_codes(shape)),
        }
    }

    pub fn scratch_bytes(self, shape: &GemmShape, multiprocessors: usize) -> usize {
        match self {
            // The counter that tiles are claimed from, unless the clusters take them all at once.
            Self::Hopper => {
                let at_once =
                    capped(multiprocessors) / PK_SM90_CLUSTER as usize * PK_SM90_TILE_SLOTS as usize;
                if most_cluster_tiles(shape) > at_once { size_of::<i32>() } else { 0 }
            }
            Self::Cutlass { .. } => {
                PK_SM100_ARGUMENT_BYTES as usize
                    + PK_SM100_BYTES_PER_MULTIPROCESSOR as usize * multiprocessors
            }
            _ => 0,
        }
    }
}

/// The rows in each piece, if a weight gradient of one group is better split. Only the shape decides, so the order of
/// the sum is the same on every GPU.
pub(super) fn split_rows(shape: &GemmShape) -> Option<usize> {
    const WANTED_TILES: usize = 64;
    // The tensor cores truncate, and that error grows with the length of a sum.
    const ROWS: [usize; 2] = [1 << 11, 1 << 17];
    shape.rows_per_group().filter(|_| shape.groups == 1)?;
    let pieces = (WANTED_TILES / most_cluster_tiles(shape)).max(shape.rows.div_ceil(ROWS[1])).max(1);
    Some(shape.rows.div_ceil(pieces).max(ROWS[0]).next_multiple_of(TILE_ROWS))
        .filter(|&rows| rows < shape.rows)
}

fn most_cluster_tiles(shape: &GemmShape) -> usize {
    most_tiles(shape, PK_SM90_TILE_ROWS, PK_SM90_TILE_COLUMNS * PK_SM90_CLUSTER)
}

/// Whether Hopper's GEMMs can read BF16 weights from two tensors of `rows` rows an expert. No box may span both.
pub fn reads_halves(rows: usize) -> bool {
    rows.is_multiple_of(PK_SM90_BOX as usize)
}

/// A cluster cannot share gathered rows, which slows a GEMM that is bound by arithmetic by a third. A copy costs
/// less than that unless the GEMM has few rows, or few columns in BF16. A weight gradient loses little, and runs
/// when there is least memory to spare for a copy.
fn gathers_in_loads(shape: &GemmShape) -> bool {
    const NARROW_COLUMNS: usize = 768;
    const FEW_ROWS: usize = 64;
    let is_narrow = shape.columns <= NARROW_COLUMNS && !shape.suits_fp8_cores();
    shape.rows_per_group().is_some() || is_narrow || shape.rows <= FEW_ROWS * shape.groups
}

/// Hopper's input gradient dequantizes NVFP4 weights again for each tile of rows. With many of those, a pass of its
/// own costs less.
pub fn dequantizes_in_registers(shape: &GemmShape) -> bool {
    const MOST_ROWS: usize = 768;
    shape.b == Format::Nvfp4 && shape.rows <= MOST_ROWS * shape.groups
}

/// The smallest tile that holds a group of the mean size.
fn cutlass_tile_rows(shape: &GemmShape) -> u32 {
    let is_forward = matches!(shape.product, Product::Forward { .. });
    [PK_SM100_NARROW_ROWS, PK_SM100_MIDDLE_ROWS]
        .into_iter()
        .find(|&rows| is_forward && shape.rows <= shape.groups * rows as usize)
        .unwrap_or(PK_SM100_WIDE_ROWS)
}

/// CUTLASS counts the scales of one matrix in 32 bits.
fn scales_suit_cutlass(shape: &GemmShape) -> bool {
    let bytes = |layout: Layout| layout.block_scale_bytes() / layout.rows.stack().0;
    shape.layouts().into_iter().all(|layout| i32::try_from(bytes(layout)).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::narrow::TINY;

    fn forward(groups: usize, rows: usize, columns: usize) -> GemmShape {
        let (format, product) = (Format::Bf16, Product::Forward { k: 64 });
        GemmShape { a: format, b: format, exact: false, product, groups, rows, columns }
    }

    fn plain(shape: GemmShape) -> Gemm {
        Gemm::new(shape, Default::default(), Default::default())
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
    fn only_a_wide_gemm_of_many_rows_gathers_into_a_copy() {
        let gathers = |shape| GemmKernel::Hopper.fusion(&plain(shape)).gathers_data;
        let large = forward(128, 1 << 17, 4096);
        assert!(!gathers(large) && !gathers(GemmShape { rows: 128 * 65, ..large }));
        assert!(gathers(GemmShape { rows: 4096, ..large }) && gathers(GemmShape { columns: 512, ..large }));
        assert!(gathers(GemmShape { product: Product::WeightGradient { out_rows: 4096 }, ..large }));
        assert!(GemmKernel::Portable.fusion(&plain(large)).gathers_data);
    }

    #[test]
    fn weights_of_many_rows_are_dequantized_by_a_pass() {
        let in_registers = |rows: usize| {
            dequantizes_in_registers(&GemmShape { b: Format::Nvfp4, ..forward(32, 32 * rows, 2048) })
        };
        assert_eq!([1, 512, 1024].map(in_registers), [true, true, false]);
    }

    #[test]
    fn blackwell_takes_packed_operands_as_they_are() {
        use GemmKernel::{Cutlass, Portable, Sm120};
        let kernels = |shape| {
            [GpuPath::Sm100, GpuPath::Sm110, GpuPath::Sm120].map(|path| {
                GemmKernel::choose(&shape, path, Size { multiprocessors: 132, shared_kib: 228 }, false)
                    .unwrap()
            })
        };
        let [narrow, middle, wide] = [64, 128, 256].map(|tile_rows| Cutlass { tile_rows });
        assert_eq!(kernels(forward(128, 1 << 17, 2048)), [wide, wide, Sm120]);
        let gradient = GemmShape { product: Product::InputGradient { k: 64 }, ..forward(128, 8, 2048) };
        assert_eq!(kernels(gradient)[..2], [wide, wide]);
        let plan = NarrowPlan { tile: TINY, splits: 1, split_k: 64, blocks: 256 };
        let smallest = GemmKernel::Narrow { plan, on_hopper: false };
        assert_eq!(kernels(forward(128, 8, 2048)), [narrow, narrow, smallest]);
        for (format, exact) in [(Format::Nvfp4, false), (Format::Mxfp8, false), (Format::Mxfp8, true)] {
            let with_rows = |rows| GemmShape { a: format, b: format, exact, ..forward(128, rows, 2048) };
            assert_eq!(kernels(with_rows(8)), [narrow, narrow, Sm120]);
            assert_eq!(kernels(with_rows(128 * 65)), [middle, middle, Sm120]);
            assert_eq!(kernels(with_rows(128 * 129)), [wide, wide, Sm120]);
            assert_eq!(kernels(with_rows(1 << 17)), [wide, wide, Sm120]);
            assert_eq!(kernels(with_rows(1 << 30)), [Portable, Portable, Sm120]);
            assert!([wide, Sm120].iter().all(|kernel| !kernel.decodes_a(&with_rows(8))));
        }
    }
}
