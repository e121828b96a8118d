//! Chooses a GEMM's kernel from shapes alone, since the offsets stay on the device.
//!
//! Each kernel has a module that implements [`Kernel`]: it says which pairs of formats the kernel takes, what
//! the kernel fuses, and how the kernel is launched.

mod cutlass;
mod hopper;
mod narrow;
mod narrow_plan;
mod portable;
mod sm120;
mod tensor_map;
mod thin;

use std::sync::atomic::{AtomicUsize, Ordering};

use cutlass::Cutlass;
pub use cutlass::MXFP4_K_MULTIPLE;
use hopper::Hopper;
pub use hopper::{dequantizes_in_registers, expands_weights, reads_halves};
use narrow::Narrow;
use narrow_plan::NarrowPlan;
pub use narrow_plan::has_few_rows;
use portable::Portable;
use sm120::Sm120;
use thin::Thin;

use super::abi::*;
use super::device::Size;
use super::plan::most_tiles;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::format::scale_layout::TILE_ROWS;
use crate::problem::{Address, Epilogue, Gemm, GemmShape};
use crate::registry::GpuPath;

/// What the planner needs to know about one GEMM kernel.
pub trait Kernel {
    /// Whether the kernel reads A and B in the formats that `shape` names.
    fn takes(&self, shape: &GemmShape) -> bool;

    fn fusion(&self, gemm: &Gemm) -> Fusion;

    /// The number of pieces that the sum over K is cut into.
    fn splits(&self, shape: &GemmShape, may_split: bool) -> usize {
        split_rows(shape).filter(|_| may_split).map_or(1, |rows| shape.rows.div_ceil(rows))
    }

    fn scratch_bytes(&self, _gemm: &Gemm, _sms: usize) -> usize {
        0
    }

    fn launch(&self, launch: Launch) -> Result<()>;

    /// Whether a pass has to decode A to BF16 first. The pass decodes A once, whereas the kernel would decode
    /// it again for each tile of columns.
    fn decodes_a(&self, shape: &GemmShape) -> bool {
        shape.a != Format::Bf16 && !self.takes(shape)
    }
}

/// The steps that a GEMM's kernel does itself. The lowering runs each of the other steps as a separate job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fusion {
    /// Whether the kernel can take [`Gemm::unquantized`].
    pub quantizes_a: bool,
    pub gathers_data: bool,
    pub gathers_scales: bool,
    pub adds_low_rank: bool,
    /// Whether the kernel also adds the low-rank product when each row names its own LoRA adapter.
    pub picks_adapters: bool,
    pub has_epilogue: bool,
    /// Whether the epilogue can write its results in MXFP8. A forward epilogue can then also write block FP8.
    pub writes_fp8: bool,
    /// Whether the kernel can take [`Gemm::ungrouped_scales`].
    pub reads_ungrouped_scales: bool,
    /// Whether the kernel can take [`Gemm::ids`].
    pub reads_ids: bool,
}

/// One launch of a GEMM. Only a [`Launcher`] makes one, so the caller of `cuda::multiply` vouches for the
/// tensors.
pub struct Launch<'a> {
    gemm: &'a Gemm,
    /// The shape that the grid covers. Each piece of a split weight gradient counts as a group.
    shape: GemmShape,
    parameters: PkGemm,
    launcher: &'a Launcher,
    scratch: Address,
    /// Whether Hopper runs a Blackwell kernel's emulator.
    emulated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmKernel {
    Portable,
    Thin,
    Hopper,
    Narrow(Narrow),
    Cutlass(Cutlass),
    Sm120,
}

impl GemmKernel {
    pub fn choose(shape: &GemmShape, path: GpuPath, size: Size, may_split: bool) -> Result<Self> {
        // Block FP8 needs the sum of each span of 128 values scaled. On the BF16 tensor cores, only the
        // portable narrow kernel does that.
        if shape.b == Format::Fp8Block && !(path == GpuPath::Sm90 && hopper::takes_fp8_cores(shape)) {
            return Ok(Self::Narrow(Narrow {
                plan: NarrowPlan::by_spans(shape, size, may_split)?,
                on_hopper: false,
            }));
        }
        let cutlass = Cutlass::new(shape);
        let wide = match path {
            // On the BF16 tensor cores, only the portable kernels round NVFP4's values.
            _ if shape.b == Format::RoundedNvfp4 && !(path == GpuPath::Sm90 && expands_weights(shape)) => {
                Self::Portable
            }
            GpuPath::Sm90 => Self::Hopper,
            // The Blackwell kernels cannot write the FP32 partials that a split needs.
            _ if may_split && split_rows(shape).is_some() => Self::Portable,
            GpuPath::Sm100 | GpuPath::Sm110 if cutlass.takes(shape) => Self::Cutlass(cutlass),
            GpuPath::Sm120 if Sm120.takes(shape) => Self::Sm120,
            _ => Self::Portable,
        };
        // CUTLASS's kernel and sm_120's block-scaled kernel use other instructions than the narrow kernels,
        // and may round their sums differently. A row's bits must not depend on its batch, so they take the
        // small batches too.
        if matches!(wide, Self::Cutlass(_)) || (wide == Self::Sm120 && shape.a.is_block_scaled()) {
            return Ok(wide);
        }
        let on_hopper = wide == Self::Hopper;
        Ok(match NarrowPlan::choose(shape, on_hopper, size, may_split)? {
            Some(plan) => Self::Narrow(Narrow { plan, on_hopper }),
            None if Thin.takes(shape) => Self::Thin,
            None => wide,
        })
    }

    pub fn get(&self) -> &dyn Kernel {
        match self {
            Self::Portable => &Portable,
            Self::Thin => &Thin,
            Self::Hopper => &Hopper,
            Self::Narrow(kernel) => kernel,
            Self::Cutlass(kernel) => kernel,
            Self::Sm120 => &Sm120,
        }
    }
}

impl Launcher {
    pub(super) fn multiply(
        &self,
        gemm: &Gemm,
        kernel: GemmKernel,
        scratch: Address,
        emulated: bool,
    ) -> Result<()> {
        let (mut shape, mut parameters) = (gemm.shape, PkGemm::from(gemm));
        if shape.total_out_rows() == 0 {
            return Ok(());
        }
        if let Some(rows) = split_rows(&shape).filter(|_| !gemm.partials.is_null()) {
            shape.groups = shape.rows.div_ceil(rows);
            parameters.groups = PkGroups::new(Address::default(), shape.groups, shape.rows);
            parameters.split_k = rows as i32;
        }
        kernel.get().launch(Launch { gemm, shape, parameters, launcher: self, scratch, emulated })
    }

    pub(super) fn add_low_rank(&self, gemm: &Gemm) -> Result<()> {
        match most_tiles(&gemm.shape, PK_LOW_RANK_TILE_ROWS, PK_LOW_RANK_TILE_COLUMNS) {
            0 => Ok(()),
            grid => launch!(pk_add_low_rank(&PkGemm::from(gemm), grid as i32, self.stream)),
        }
    }
}

/// The most SMs that a persistent wide kernel takes.
static CAP: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Limits the SMs that the wide kernels take. The limit changes only their grids, and no bit of a result.
pub fn cap_multiprocessors(count: Option<usize>) {
    CAP.store(count.map_or(usize::MAX, |count| count.max(PK_SM90_CLUSTER as usize)), Ordering::Relaxed);
}

fn capped(sms: usize) -> usize {
    sms.min(CAP.load(Ordering::Relaxed))
}

/// A weight gradient of one group may have too few tiles to fill the GPU, and is then split along its rows.
/// This returns the rows in each piece. Only the shape decides, so the order of the sum is the same on every
/// GPU.
fn split_rows(shape: &GemmShape) -> Option<usize> {
    const WANTED_TILES: usize = 64;
    // The fewest and the most rows in a piece. The tensor cores truncate their sums, and that error grows
    // with the length of a sum.
    const ROWS: [usize; 2] = [1 << 11, 1 << 17];
    shape.rows_per_group().filter(|_| shape.groups == 1)?;
    let pieces = (WANTED_TILES / hopper::most_cluster_tiles(shape)).max(shape.rows.div_ceil(ROWS[1])).max(1);
    Some(shape.rows.div_ceil(pieces).max(ROWS[0]).next_multiple_of(TILE_ROWS))
        .filter(|&rows| rows < shape.rows)
}

/// Whether a kernel that takes `columns` columns of the gate with the same columns of the up projection can
/// fuse this activation. It can if the activation has no gate, or if the width is a multiple of `columns`.
fn pairs_halves(epilogue: &Epilogue, columns: u32) -> bool {
    !epilogue.activation.is_gated() || epilogue.width.is_multiple_of(columns as usize)
}

/// Lets the tests break an emulator, to see that the first run catches the fault.
fn with_injected_fault(mut gemm: PkGemm) -> Result<PkGemm> {
    match std::env::var("PRIME_KERNELS_TWIN_FAULT").as_deref() {
        Ok("launch") => return Err(Error::system("the emulator", "it was told to")),
        Ok("group") if gemm.groups.count > 1 => gemm.groups.count -= 1,
        _ => {}
    }
    Ok(gemm)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Product;
    use narrow_plan::TINY;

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
        assert_eq!(hopper::grid(&forward(128, 1 << 17, 2048), 113), 112);
        assert_eq!(hopper::grid(&forward(128, 1, 8), 132), 2);
    }

    #[test]
    fn only_a_wide_gemm_of_many_rows_gathers_into_a_copy() {
        let gathers = |shape| Hopper.fusion(&plain(shape)).gathers_data;
        let large = forward(128, 1 << 17, 4096);
        assert!(!gathers(large) && !gathers(GemmShape { rows: 128 * 65, ..large }));
        assert!(gathers(GemmShape { rows: 4096, ..large }) && gathers(GemmShape { columns: 512, ..large }));
        assert!(gathers(GemmShape { product: Product::WeightGradient { out_rows: 4096 }, ..large }));
        assert!(Portable.fusion(&plain(large)).gathers_data);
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
        use GemmKernel::{Portable, Sm120};
        let kernels = |shape| {
            [GpuPath::Sm100, GpuPath::Sm110, GpuPath::Sm120].map(|path| {
                GemmKernel::choose(&shape, path, Size { multiprocessors: 132, shared_kib: 228 }, false)
                    .unwrap()
            })
        };
        let [narrow, middle, wide] =
            [64, 128, 256].map(|tile_rows| GemmKernel::Cutlass(Cutlass { tile_rows }));
        assert_eq!(kernels(forward(128, 1 << 17, 2048)), [wide, wide, Sm120]);
        let gradient = GemmShape { product: Product::InputGradient { k: 64 }, ..forward(128, 8, 2048) };
        assert_eq!(kernels(gradient)[..2], [wide, wide]);
        let plan = NarrowPlan {
            tile: TINY,
            splits: 1,
            split_k: 64,
            blocks: 256,
            claiming_blocks: None,
            shared_kib: 228,
        };
        let smallest = GemmKernel::Narrow(Narrow { plan, on_hopper: false });
        assert_eq!(kernels(forward(128, 8, 2048)), [narrow, narrow, smallest]);
        for (format, exact) in [(Format::Nvfp4, false), (Format::Mxfp8, false), (Format::Mxfp8, true)] {
            let with_rows = |rows| GemmShape { a: format, b: format, exact, ..forward(128, rows, 2048) };
            assert_eq!(kernels(with_rows(8)), [narrow, narrow, Sm120]);
            assert_eq!(kernels(with_rows(128 * 65)), [middle, middle, Sm120]);
            assert_eq!(kernels(with_rows(128 * 129)), [wide, wide, Sm120]);
            assert_eq!(kernels(with_rows(1 << 17)), [wide, wide, Sm120]);
            assert_eq!(kernels(with_rows(1 << 30)), [Portable, Portable, Sm120]);
            assert!([wide, Sm120].iter().all(|kernel| !kernel.get().decodes_a(&with_rows(8))));
        }
        let mixed = |rows, k| {
            let (a, b, product) = (Format::Mxfp8, Format::Mxfp4, Product::Forward { k });
            kernels(GemmShape { a, b, product, ..forward(128, rows, 2048) })
        };
        assert_eq!([mixed(8, 2048), mixed(1 << 17, 2048)], [[narrow, narrow, Sm120], [wide, wide, Sm120]]);
        assert_eq!(mixed(128 * 128, 2048), [narrow, narrow, Sm120]);
        // CUTLASS cannot take this K, whatever the batch.
        assert_eq!(mixed(1 << 17, 2880), [Portable, Portable, Sm120]);
        assert!(matches!(mixed(8, 2880), [GemmKernel::Narrow(_), GemmKernel::Narrow(_), Sm120]));
    }

    #[test]
    fn a_pair_that_no_kernel_takes_has_its_a_decoded() {
        let size = Size { multiprocessors: 132, shared_kib: 228 };
        for path in [GpuPath::Sm80, GpuPath::Sm90, GpuPath::Sm100, GpuPath::Sm120] {
            for rows in [8, 1 << 17] {
                let (a, b) = (Format::Mxfp8, Format::RoundedNvfp4);
                let shape = GemmShape { a, b, exact: true, ..forward(128, rows, 2048) };
                let kernel = GemmKernel::choose(&shape, path, size, false).unwrap();
                let decoded = GemmShape { a: Format::Bf16, ..shape };
                assert!(kernel.get().decodes_a(&shape) && kernel.get().takes(&decoded));
            }
        }
    }
}
