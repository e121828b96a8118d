//! Chooses the tile, the grid and the split of K for a narrow GEMM, which is one whose groups have few rows.
//! Every tile gives the same bits. Splitting K changes them.

use super::hopper::{expands_weights, takes_fp8_cores};
use super::{Kernel, Thin};
use crate::cuda::abi::PK_NARROW_SPLIT_MULTIPLE;
use crate::cuda::device::Size;
use crate::cuda::plan::most_tiles;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::problem::{GemmShape, Product};

const VARIABLE: &str = "PRIME_KERNELS_TILE";
const WIDE: &str = "wide";

/// One of the shapes in csrc/gemm/narrow/tile.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NarrowTile {
    name: &'static str,
    pub rows: u32,
    pub columns: u32,
    pub deep: bool,
    /// Whether a stage holds 128 bytes of each weight column, even if the weights are quantized.
    pub has_long_stages: bool,
    /// Whether the kernel decodes NVFP4 by looking codes up in a table in shared memory.
    has_table: bool,
    /// The number of thread blocks that fit one of Hopper's SMs at once.
    occupancy: usize,
}

pub const TINY: NarrowTile = NarrowTile {
    name: "16x64",
    rows: 16,
    columns: 64,
    deep: false,
    has_long_stages: false,
    has_table: false,
    occupancy: 5,
};
/// This tile is a separate kernel, csrc/gemm/narrow/slim.cu, which every GPU runs.
pub const SLIM: NarrowTile = NarrowTile { name: "16x16", columns: 16, occupancy: 2, ..TINY };
const DEEP: NarrowTile = NarrowTile { name: "deep", deep: true, has_long_stages: true, occupancy: 1, ..TINY };
const SMALL: NarrowTile = NarrowTile { name: "32x128", rows: 32, columns: 128, occupancy: 4, ..TINY };
const MEDIUM: NarrowTile = NarrowTile { name: "64x128", rows: 64, occupancy: 2, ..SMALL };
const TALL: NarrowTile = NarrowTile { name: "96x128", rows: 96, ..MEDIUM };
const LONG_TINY: NarrowTile = NarrowTile { has_long_stages: true, occupancy: 4, ..TINY };
const TABLED_TINY: NarrowTile = NarrowTile { has_long_stages: true, has_table: true, occupancy: 2, ..TINY };
const TABLED_SMALL: NarrowTile = NarrowTile { has_table: true, occupancy: 2, ..SMALL };
const FLAT: NarrowTile = NarrowTile { name: "32x256", columns: 256, ..TABLED_SMALL };
const BROAD: NarrowTile = NarrowTile { name: "64x256", rows: 64, columns: 256, occupancy: 1, ..TABLED_SMALL };
const TILES: [NarrowTile; 8] = [SLIM, DEEP, TINY, SMALL, FLAT, MEDIUM, BROAD, TALL];

const HOPPER_KIB: usize = 228;
/// The most shared memory that a portable thread block takes, counting the part that the driver reserves.
const PORTABLE_KIB: usize = 82;
const FEW_ROWS: usize = 128;
/// A shorter piece of K loses more time to its start-up and its partials than the split gains.
const LEAST_SPLIT_K: usize = 1024;
const SHORT_K: usize = 1024;
const MANY_GROUPS: usize = 256;

pub fn has_few_rows(shape: &GemmShape) -> bool {
    shape.rows <= FEW_ROWS * shape.groups
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NarrowPlan {
    pub tile: NarrowTile,
    pub splits: usize,
    pub split_k: usize,
    /// The thread blocks that each piece of K gets.
    pub blocks: usize,
    /// The thread blocks if they can claim their tiles from a counter. It is `None` if they would gain
    /// nothing by that, or the kernel cannot do it.
    pub claiming_blocks: Option<usize>,
    /// The shared memory of one SM.
    pub shared_kib: usize,
}

impl NarrowPlan {
    /// Returns `None` if a wide kernel suits the problem better.
    pub fn choose(
        shape: &GemmShape,
        on_hopper: bool,
        Size { multiprocessors, shared_kib }: Size,
        may_split: bool,
    ) -> Result<Option<Self>> {
        let forced = std::env::var_os(VARIABLE).unwrap_or_default();
        Planner { shape, on_hopper, multiprocessors, shared_kib, may_split }.plan(&forced.to_string_lossy())
    }

    /// Plans block FP8 weights on the BF16 tensor cores. That GEMM exists in two portable narrow tiles, and
    /// in no wide kernel.
    pub fn by_spans(shape: &GemmShape, size: Size, may_split: bool) -> Result<Self> {
        let is_tiny = Self::choose(shape, false, size, may_split)?.is_some_and(|plan| plan.tile == TINY);
        let Size { multiprocessors, shared_kib } = size;
        let planner = Planner { shape, on_hopper: false, multiprocessors, shared_kib, may_split };
        Ok(planner.launch(if is_tiny { TINY } else { MEDIUM }, shape.layouts()[1].width))
    }
}

struct Planner<'a> {
    shape: &'a GemmShape,
    on_hopper: bool,
    multiprocessors: usize,
    shared_kib: usize,
    may_split: bool,
}

impl Planner<'_> {
    fn plan(&self, forced: &str) -> Result<Option<NarrowPlan>> {
        let named = TILES.into_iter().find(|tile| tile.name == forced);
        if named.is_none() && !["", WIDE].contains(&forced) {
            let names = TILES.map(|tile| tile.name).join(", ");
            return Err(Error::argument(
                VARIABLE,
                format!("be {names}, {WIDE} or unset"),
                format!("{forced:?}"),
            ));
        }
        let Product::Forward { k } = self.shape.product else { return Ok(None) };
        let tile = if forced.is_empty() { self.best_tile(k) } else { named };
        Ok(tile.map(|tile| self.launch(self.nearest(tile), k)))
    }

    /// Not every tile is compiled for every format. This returns the closest one that is compiled for these
    /// weights.
    fn nearest(&self, tile: NarrowTile) -> NarrowTile {
        match tile {
            SLIM if !self.has_slim() => self.nearest(TINY),
            DEEP if !self.has_deep() => self.nearest(TINY),
            TINY if self.has_tables() => TABLED_TINY,
            TINY if self.is_shuffled() || self.expands() => LONG_TINY,
            SMALL if self.has_tables() => TABLED_SMALL,
            SMALL if self.on_hopper && self.shape.a.is_plain_fp8() && takes_fp8_cores(self.shape) => MEDIUM,
            FLAT if !self.has_tables() => self.nearest(SMALL),
            BROAD if !self.has_tables() => self.nearest(MEDIUM),
            MEDIUM if self.is_shuffled() => TALL,
            TALL if !self.has_tall() => MEDIUM,
            _ => tile,
        }
    }

    fn best_tile(&self, k: usize) -> Option<NarrowTile> {
        let is_long = k > SHORT_K;
        if self.has_deep()
            && is_long
            && self.waves(DEEP) <= 1.
            && (!self.may_split || self.shape.rows <= DEEP.rows as usize)
        {
            return Some(DEEP);
        }
        match self.shape.groups {
            1 => self.dense_tile(),
            _ if self.has_slim() && self.average_rows() <= 32 => Some(SLIM),
            _ if self.is_shuffled() => self.routed_shuffled_tile(),
            _ if self.expands() => self.routed_expanding_tile(),
            _ if self.has_tables() => self.routed_nvfp4_tile(is_long),
            _ => self.routed_tile(),
        }
    }

    /// Tiles are chosen larger than the average group. Routing is skewed, and a group that needs a second
    /// tile reads and decodes its weights twice.
    fn routed_tile(&self) -> Option<NarrowTile> {
        let most_rows = match self.on_hopper {
            false => FEW_ROWS,
            // The wide FP8 kernel needs one more launch, to gather the scales, so the narrow one wins for
            // longer.
            true if takes_fp8_cores(self.shape) => 64,
            true => 32,
        };
        // A wider tile spreads its fixed start-up time over more columns. A tile with more warps finishes
        // sooner when it has an SM to itself.
        match self.average_rows() {
            ..=4 if self.waves(SMALL) < 6. => Some(TINY),
            ..=16 if self.waves(SMALL) > 1. => Some(SMALL),
            17..=32 if self.has_tall() => Some(TALL),
            average => (average <= most_rows).then_some(MEDIUM),
        }
    }

    fn routed_nvfp4_tile(&self, is_long: bool) -> Option<NarrowTile> {
        let has_whole_tiles = self.shape.columns.is_multiple_of(BROAD.columns as usize);
        let suits_broad = has_whole_tiles && self.waves(BROAD) >= 3.;
        let suits_flat = has_whole_tiles && self.likely_waves(FLAT) >= 1.8;
        // With a short K and many waves, the tiny tile spends most of its time starting up.
        let suits_tiny = is_long || self.waves(TABLED_TINY) < 16.;
        match self.average_rows() {
            ..=16 if suits_flat => Some(FLAT),
            ..=4 if suits_tiny => Some(TINY),
            ..=16 => Some(SMALL),
            17..=32 if suits_broad => Some(BROAD),
            25..=32 if is_long => Some(TALL),
            17..=32 => Some(MEDIUM),
            33..=64 => Some(TALL),
            _ => None,
        }
    }

    fn routed_shuffled_tile(&self) -> Option<NarrowTile> {
        match self.average_rows() {
            ..=4 => Some(TINY),
            5..=16 => Some(SMALL),
            17..=64 => Some(TALL),
            _ => None,
        }
    }

    fn routed_expanding_tile(&self) -> Option<NarrowTile> {
        match self.average_rows() {
            ..=4 => Some(TINY),
            5..=15 => Some(SMALL),
            16..=48 => Some(MEDIUM),
            _ => None,
        }
    }

    /// As long as the tiles leave part of the GPU idle, the smallest tile finishes first.
    fn dense_tile(&self) -> Option<NarrowTile> {
        let (rows, per_multiprocessor) =
            (self.shape.rows, |tile| self.tiles(tile).div_ceil(self.multiprocessors));
        if rows <= TINY.rows as usize || (!self.may_split && per_multiprocessor(TINY) <= 2) {
            return Some(TINY);
        }
        (rows <= MEDIUM.rows as usize || per_multiprocessor(MEDIUM) == 1).then_some(MEDIUM)
    }

    /// The deep tile exists only for weights that Hopper decodes in registers.
    fn has_deep(&self) -> bool {
        self.on_hopper && self.shape.b != Format::Bf16 && !takes_fp8_cores(self.shape)
    }

    fn is_shuffled(&self) -> bool {
        self.shape.b == Format::ShuffledNvfp4
    }

    fn expands(&self) -> bool {
        self.on_hopper && expands_weights(self.shape)
    }

    /// Only four-bit weights in the standard layout, on Hopper's BF16 tensor cores, have the tiles with a table.
    fn has_tables(&self) -> bool {
        self.on_hopper && matches!(self.shape.b, Format::Nvfp4 | Format::Mxfp4) && !self.expands()
    }

    fn has_slim(&self) -> bool {
        Thin.takes(self.shape) && !self.may_split
    }

    fn has_tall(&self) -> bool {
        self.has_tables() || (self.on_hopper && matches!(self.shape.b, Format::Bf16 | Format::ShuffledNvfp4))
    }

    fn average_rows(&self) -> usize {
        self.shape.rows.div_ceil(self.shape.groups)
    }

    fn launch(&self, tile: NarrowTile, k: usize) -> NarrowPlan {
        let (tiles, resident) = (self.tiles(tile), self.resident(tile));
        // K is cut into as many pieces as the GPU can run at once.
        let wanted = if self.may_split { (resident / tiles.max(1)).min(k / LEAST_SPLIT_K).max(1) } else { 1 };
        let split_k = k.div_ceil(wanted).next_multiple_of(PK_NARROW_SPLIT_MULTIPLE as usize).min(k);
        // With no counter, the hardware balances one thread block for each tile better than a persistent loop
        // balances its tiles. The loop then wins only if start-up is much of a tile's time, or if the groups
        // are so small that all tiles take equally long.
        let starts_slowly = tile.has_table
            || self.is_shuffled()
            || self.expands()
            || k <= SHORT_K
            || self.shape.groups > MANY_GROUPS;
        let are_alike = self.shape.groups > 1 && self.average_rows() <= 4;
        let splits = k.div_ceil(split_k);
        let can_persist = self.on_hopper && !tile.deep && tile != SLIM && tiles > resident;
        let blocks = if can_persist && (starts_slowly || are_alike) { resident } else { tiles };
        // K is split only if every tile is resident, so the splits never share a counter.
        let claiming_blocks = can_persist.then_some(resident);
        NarrowPlan { tile, splits, split_k, blocks, claiming_blocks, shared_kib: self.shared_kib }
    }

    /// The number of thread blocks that fit the GPU at once. A tile's shared memory is sized for Hopper, so
    /// fewer fit a GPU that has less. There the small tile shortens its ring until two fit, which it can unless
    /// the weights have a byte each.
    fn resident(&self, tile: NarrowTile) -> usize {
        let fit = self.shared_kib / (HOPPER_KIB / tile.occupancy).min(PORTABLE_KIB);
        let least = if tile == SMALL && self.shape.b.codec().bits != 8 { 2 } else { 1 };
        fit.clamp(least, tile.occupancy) * self.multiprocessors
    }

    /// How many times over the tiles can fill the GPU.
    fn waves(&self, tile: NarrowTile) -> f32 {
        self.tiles(tile) as f32 / self.resident(tile) as f32
    }

    /// Like `waves`, but counts only the groups that random routing is expected to give a row, with one tile
    /// of rows each.
    fn likely_waves(&self, tile: NarrowTile) -> f32 {
        let (rows, groups) = (self.shape.rows as f32, self.shape.groups as f32);
        let live_groups = groups * (1. - (-rows / groups).exp());
        live_groups * self.shape.columns.div_ceil(tile.columns as usize) as f32 / self.resident(tile) as f32
    }

    fn tiles(&self, tile: NarrowTile) -> usize {
        most_tiles(self.shape, tile.rows, tile.columns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(format: Format, groups: usize, rows: usize, columns: usize, k: usize) -> GemmShape {
        GemmShape {
            a: Format::Bf16,
            b: format,
            exact: false,
            product: Product::Forward { k },
            groups,
            rows,
            columns,
        }
    }

    fn plan(forced: &str, shape: GemmShape, on_hopper: bool, may_split: bool) -> Option<NarrowPlan> {
        Planner { shape: &shape, on_hopper, multiprocessors: 132, shared_kib: HOPPER_KIB, may_split }
            .plan(forced)
            .unwrap()
    }

    #[test]
    fn a_gpu_with_less_shared_memory_holds_fewer_thread_blocks() {
        let shape = &shape(Format::Nvfp4, 1, 1, 64, 64);
        let resident = |shared_kib| {
            let planner =
                Planner { shape, on_hopper: false, multiprocessors: 1, shared_kib, may_split: false };
            [TINY, SMALL, MEDIUM].map(|tile| planner.resident(tile))
        };
        assert_eq!([228, 164, 100].map(resident), [[5, 4, 2], [3, 2, 2], [2, 2, 1]]);
    }

    fn tile(forced: &str, format: Format, rows: usize, on_hopper: bool) -> Option<NarrowTile> {
        plan(forced, shape(format, 32, rows, 4096, 64), on_hopper, false).map(|plan| plan.tile)
    }

    #[test]
    fn the_tile_grows_with_the_average_group() {
        let tiles =
            |format, on_hopper| [8, 256, 1024, 4096, 4097].map(|rows| tile("", format, rows, on_hopper));
        assert_eq!(tiles(Format::Nvfp4, true), [Some(TABLED_TINY), Some(FLAT), Some(BROAD), None, None]);
        assert_eq!(tiles(Format::Bf16, true), [Some(TINY), Some(SMALL), Some(TALL), None, None]);
        assert_eq!(tiles(Format::Nvfp4, false), [Some(TINY), Some(SMALL), Some(MEDIUM), Some(MEDIUM), None]);
    }

    #[test]
    fn four_bit_weights_by_fp8_take_the_wide_kernel_from_49_rows() {
        let tile = |rows: usize| {
            let shape =
                GemmShape { a: Format::InterleavedFp8, ..shape(Format::Mxfp4, 32, 32 * rows, 4096, 128) };
            plan("", shape, true, false).map(|plan| plan.tile)
        };
        assert_eq!([4, 8, 48, 49].map(tile), [Some(LONG_TINY), Some(SMALL), Some(MEDIUM), None]);
    }

    #[test]
    fn a_short_k_takes_no_deep_tile_and_the_tall_one_later() {
        let tile = |format, rows, k| plan("", shape(format, 32, rows, 1024, k), true, false).unwrap().tile;
        assert_eq!([8, 1024].map(|rows| tile(Format::Nvfp4, rows, 2048)), [DEEP, TALL]);
        assert_eq!([8, 1024, 2048].map(|rows| tile(Format::Nvfp4, rows, 1024)), [TABLED_TINY, MEDIUM, TALL]);
        assert_eq!(tile(Format::Mxfp8, 1024, 2048), MEDIUM);
    }

    #[test]
    fn a_dense_layer_takes_a_tile_that_fills_the_gpu() {
        let tile =
            |rows| plan("", shape(Format::Nvfp4, 1, rows, 8192, 8192), true, false).map(|plan| plan.tile);
        assert_eq!([8, 32, 128, 256].map(tile), [Some(DEEP), Some(TABLED_TINY), Some(MEDIUM), None]);
    }

    #[test]
    fn the_flat_tile_needs_whole_tiles_that_fill_the_gpu() {
        let tile = |rows, columns| {
            plan("", shape(Format::Nvfp4, 128, rows, columns, 2048), true, false).unwrap().tile
        };
        assert_eq!([tile(128, 1536), tile(64, 1536), tile(1024, 2880)], [FLAT, TABLED_TINY, TABLED_SMALL]);
    }

    #[test]
    fn thread_blocks_take_several_tiles_only_where_those_start_slowly_or_are_alike() {
        let blocks = |format, forced, rows, k| {
            plan(forced, shape(format, 128, rows, 2048, k), true, false).unwrap().blocks
        };
        assert_eq!([768, 4096].map(|k| blocks(Format::Bf16, "16x64", 640, k)), [660, 5120]);
        assert_eq!(blocks(Format::Bf16, "16x64", 128, 4096), 660);
        assert_eq!(["16x64", "deep"].map(|tile| blocks(Format::Nvfp4, tile, 128, 4096)), [264, 4096]);
        assert_eq!(blocks(Format::Nvfp4, "deep", 128, 768), 4096);
    }

    #[test]
    fn thread_blocks_claim_tiles_only_on_hopper_and_if_there_are_more_than_fit() {
        let blocks = |forced, rows, on_hopper| {
            plan(forced, shape(Format::Nvfp4, 128, rows, 2048, 4096), on_hopper, false)
                .unwrap()
                .claiming_blocks
        };
        assert_eq!([8, 640].map(|rows| blocks("16x64", rows, true)), [None, Some(264)]);
        assert_eq!([blocks("16x64", 640, false), blocks("deep", 640, true)], [None; 2]);
    }

    #[test]
    fn only_few_columns_of_bf16_take_the_slim_tile() {
        let tile = |format, columns| {
            plan("16x16", shape(format, 128, 128, columns, 2048), true, false).unwrap().tile
        };
        assert_eq!(
            [tile(Format::Bf16, 16), tile(Format::Bf16, 128), tile(Format::Mxfp8, 16)],
            [SLIM, TINY, TINY]
        );
        assert_eq!(plan("", shape(Format::Bf16, 128, 1024, 16, 2048), true, false).unwrap().blocks, 184);
    }

    #[test]
    fn a_tile_can_be_forced() {
        assert_eq!(tile("32x128", Format::Mxfp8, 1 << 20, true), Some(SMALL));
        assert_eq!(tile("wide", Format::Mxfp8, 1, true), None);
    }

    /// A tile that its format would replace has another tensor map than the kernel that is compiled for its
    /// size. That kernel would wait forever for bytes that TMA never loads.
    #[test]
    fn every_forced_tile_becomes_one_that_the_format_has() {
        use Format::*;
        let by_bf16 = [Bf16, Nvfp4, ShuffledNvfp4, RoundedNvfp4, Mxfp4, Mxfp8, E4m3].map(|b| (Bf16, b));
        let by_fp8 = [
            (InterleavedFp8, RoundedNvfp4),
            (InterleavedFp8, Mxfp4),
            (Mxfp8, Mxfp8),
            (Fp8Block, Fp8Block),
            (E4m3, E4m3),
        ];
        for ((a, b), on_hopper) in
            by_bf16.into_iter().chain(by_fp8).flat_map(|pair| [(pair, true), (pair, false)])
        {
            // Only Hopper's kernels read shuffled weights.
            if b == ShuffledNvfp4 && !on_hopper {
                continue;
            }
            let shape = &GemmShape { a, ..shape(b, 4, 40, 256, 256) };
            let planner =
                Planner { shape, on_hopper, multiprocessors: 132, shared_kib: HOPPER_KIB, may_split: false };
            for forced in TILES {
                let tile = planner.plan(forced.name).unwrap().unwrap().tile;
                assert_eq!(planner.nearest(tile), tile, "{a:?} by {b:?} under {}", forced.name);
                if planner.expands() {
                    assert!([LONG_TINY, SMALL, MEDIUM].contains(&tile), "{tile:?}");
                }
            }
        }
    }

    #[test]
    fn only_few_tiles_of_a_long_k_are_split_and_only_when_allowed() {
        let splits = |rows, columns, k, may_split| {
            plan("", shape(Format::Nvfp4, 1, rows, columns, k), true, may_split).map_or(1, |plan| plan.splits)
        };
        assert!(splits(64, 2048, 32768, true) >= 8);
        assert_eq!(
            [splits(64, 2048, 32768, false), splits(64, 2048, 512, true), splits(8192, 8192, 8192, true)],
            [1; 3]
        );
    }

    #[test]
    fn splits_cover_k_and_none_is_empty() {
        for k in (32..40000).step_by(32 * 7) {
            let plan = plan("", shape(Format::Nvfp4, 1, 3, 64, k), true, true).unwrap();
            assert!((plan.splits - 1) * plan.split_k < k && k <= plan.splits * plan.split_k);
        }
    }
}
