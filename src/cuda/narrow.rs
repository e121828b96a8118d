//! The plan of the GEMM for few rows a group. No tile changes a bit of the result, but a split does.

use super::abi::{PK_NARROW_SPLIT_STEP, PK_SM90_TILE_COLUMNS, PK_SM90_TILE_ROWS};
use super::gemm_plan::most_tiles;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::problem::{GemmShape, Precision, Product};

const VARIABLE: &str = "PRIME_KERNELS_TILE";
const WIDE: &str = "wide";

/// One of the shapes in csrc/gemm/narrow/tile.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NarrowTile {
    name: &'static str,
    pub rows: u32,
    pub columns: u32,
    pub deep: bool,
    /// The thread blocks that share a multiprocessor.
    occupancy: usize,
}

pub const TINY: NarrowTile = NarrowTile { name: "16x64", rows: 16, columns: 64, deep: false, occupancy: 5 };
const DEEP: NarrowTile = NarrowTile { name: "deep", deep: true, occupancy: 2, ..TINY };
const SMALL: NarrowTile = NarrowTile { name: "32x128", rows: 32, columns: 128, occupancy: 4, ..TINY };
const MEDIUM: NarrowTile = NarrowTile { name: "64x128", rows: 64, columns: 128, occupancy: 2, ..TINY };
const LARGE: NarrowTile = NarrowTile { name: "112x256", rows: 112, columns: 256, occupancy: 1, ..TINY };
const TILES: [NarrowTile; 5] = [DEEP, TINY, SMALL, MEDIUM, LARGE];

/// Each with the most rows that an average group may have. Routing is skewed, and a group that outgrows its
/// tile reads and decodes its weights again.
const ROUTED: [(NarrowTile, usize); 4] = [(TINY, 4), (SMALL, 16), (MEDIUM, 64), (LARGE, FEW_ROWS)];
const FEW_ROWS: usize = 128;
/// A shorter split spends more on its start and its sums than it gains.
const LEAST_SPLIT_DEPTH: usize = 1024;

pub fn has_few_rows(rows: usize, groups: usize) -> bool {
    rows <= FEW_ROWS * groups
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NarrowPlan {
    pub tile: NarrowTile,
    pub splits: usize,
    pub split_depth: usize,
}

impl NarrowPlan {
    /// None if a wide tile is better.
    pub fn choose(
        shape: &GemmShape,
        on_hopper: bool,
        multiprocessors: usize,
        may_split: bool,
    ) -> Result<Option<Self>> {
        let forced = std::env::var_os(VARIABLE).unwrap_or_default();
        Planner { shape, on_hopper, multiprocessors, may_split }.plan(&forced.to_string_lossy())
    }
}

struct Planner<'a> {
    shape: &'a GemmShape,
    on_hopper: bool,
    multiprocessors: usize,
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
        let Product::Forward { depth } = self.shape.product else { return Ok(None) };
        let tile = if forced.is_empty() { self.best_tile(depth) } else { named };
        Ok(tile.and_then(|tile| self.built(tile)).map(|tile| self.split(tile, depth)))
    }

    fn best_tile(&self, depth: usize) -> Option<NarrowTile> {
        let GemmShape { groups, rows, .. } = *self.shape;
        let tile = match groups {
            1 => self.dense_tile(depth),
            _ => ROUTED.into_iter().find(|(_, most)| rows <= most * groups).map(|(tile, _)| tile),
        };
        tile.map(|tile| {
            if tile == TINY && self.tiles(DEEP) <= DEEP.occupancy * self.multiprocessors {
                DEEP
            } else {
                tile
            }
        })
    }

    /// The rows are known: the largest tile that they half fill, and of which there are enough.
    fn dense_tile(&self, depth: usize) -> Option<NarrowTile> {
        let (rows, enough) = (self.shape.rows, self.multiprocessors * 2 / 3);
        if rows > MEDIUM.rows as usize
            && most_tiles(self.shape, PK_SM90_TILE_ROWS, PK_SM90_TILE_COLUMNS) >= enough
        {
            return None;
        }
        let fits = |&tile: &NarrowTile| {
            self.built(tile) == Some(tile)
                && 2 * rows > tile.rows as usize
                && self.tiles(tile) * self.split(tile, depth).splits >= enough
        };
        Some([LARGE, MEDIUM, SMALL].into_iter().find(fits).unwrap_or(TINY))
    }

    /// The tile itself where there is such a kernel, else what stands in for it.
    fn built(&self, tile: NarrowTile) -> Option<NarrowTile> {
        let precision = self.shape.precision;
        match tile {
            DEEP if !self.on_hopper || matches!(precision, Precision::Bf16 | Precision::Mxfp8) => Some(TINY),
            LARGE if !self.on_hopper => Some(MEDIUM),
            // Hopper's wide tiles keep up with any larger format.
            LARGE if precision.format() != Some(Format::Nvfp4) => None,
            _ => Some(tile),
        }
    }

    /// As many splits as fit the GPU at once.
    fn split(&self, tile: NarrowTile, depth: usize) -> NarrowPlan {
        let most = tile.occupancy * self.multiprocessors / self.tiles(tile).max(1);
        let wanted = if self.may_split { most.min(depth / LEAST_SPLIT_DEPTH).max(1) } else { 1 };
        let split_depth = depth.div_ceil(wanted).next_multiple_of(PK_NARROW_SPLIT_STEP as usize).min(depth);
        NarrowPlan { tile, splits: depth.div_ceil(split_depth), split_depth }
    }

    fn tiles(&self, tile: NarrowTile) -> usize {
        most_tiles(self.shape, tile.rows, tile.columns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(precision: Precision, groups: usize, rows: usize, columns: usize, depth: usize) -> GemmShape {
        GemmShape { precision, product: Product::Forward { depth }, groups, rows, columns }
    }

    fn plan(forced: &str, shape: GemmShape, on_hopper: bool, may_split: bool) -> Option<NarrowPlan> {
        Planner { shape: &shape, on_hopper, multiprocessors: 132, may_split }.plan(forced).unwrap()
    }

    fn tile(forced: &str, precision: Precision, rows: usize, on_hopper: bool) -> Option<NarrowTile> {
        plan(forced, shape(precision, 32, rows, 4096, 64), on_hopper, false).map(|plan| plan.tile)
    }

    #[test]
    fn the_tile_grows_with_the_average_group() {
        let tiles = |precision, on_hopper| {
            [8, 256, 1024, 4096, 4097].map(|rows| tile("", precision, rows, on_hopper))
        };
        assert_eq!(tiles(Precision::Nvfp4, true), [Some(TINY), Some(SMALL), Some(MEDIUM), Some(LARGE), None]);
        assert_eq!(tiles(Precision::Bf16, true), [Some(TINY), Some(SMALL), Some(MEDIUM), None, None]);
        assert_eq!(
            tiles(Precision::Nvfp4, false),
            [Some(TINY), Some(SMALL), Some(MEDIUM), Some(MEDIUM), None]
        );
    }

    #[test]
    fn a_tile_can_be_forced() {
        assert_eq!(tile("32x128", Precision::Mxfp8, 1 << 20, true), Some(SMALL));
        assert_eq!(tile("wide", Precision::Mxfp8, 1, true), None);
    }

    #[test]
    fn only_few_tiles_of_a_long_depth_are_split_and_only_when_allowed() {
        let splits = |rows, columns, depth, may_split| {
            plan("", shape(Precision::Nvfp4, 1, rows, columns, depth), true, may_split)
                .map_or(1, |plan| plan.splits)
        };
        assert!(splits(64, 2048, 32768, true) >= 8);
        assert_eq!(
            [splits(64, 2048, 32768, false), splits(64, 2048, 512, true), splits(8192, 8192, 8192, true)],
            [1; 3]
        );
    }

    #[test]
    fn splits_cover_the_depth_and_none_is_empty() {
        for depth in (32..40000).step_by(32 * 7) {
            let plan = plan("", shape(Precision::Nvfp4, 1, 3, 64, depth), true, true).unwrap();
            assert!((plan.splits - 1) * plan.split_depth < depth && depth <= plan.splits * plan.split_depth);
        }
    }
}
