//! The tile of the GEMM for few rows a group. No tile changes a bit of the result.

use crate::error::{Error, Result};
use crate::format::Format;
use crate::problem::{GemmShape, Product};

const VARIABLE: &str = "PRIME_KERNELS_TILE";
const WIDE: &str = "wide";

/// One of the shapes in csrc/gemm/narrow/tile.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NarrowTile {
    pub rows: u32,
    pub columns: u32,
}

/// Each with the most rows that an average group may have. Routing is skewed, and a group that outgrows its
/// tile reads and decodes its weights again.
const TILES: [(NarrowTile, usize); 4] = [
    (NarrowTile { rows: 16, columns: 64 }, 4),
    (NarrowTile { rows: 32, columns: 128 }, 16),
    (NarrowTile { rows: 64, columns: 128 }, 64),
    (NarrowTile { rows: 112, columns: 256 }, FEW_ROWS),
];
const FEW_ROWS: usize = 128;

pub fn has_few_rows(rows: usize, groups: usize) -> bool {
    rows <= FEW_ROWS * groups
}

impl NarrowTile {
    /// None if a wide tile is better.
    pub fn choose(shape: &GemmShape, on_hopper: bool) -> Result<Option<Self>> {
        let forced = std::env::var_os(VARIABLE).unwrap_or_default();
        Self::choose_unless(&forced.to_string_lossy(), shape, on_hopper)
    }

    fn choose_unless(forced: &str, shape: &GemmShape, on_hopper: bool) -> Result<Option<Self>> {
        let index = match forced {
            "" => TILES.iter().position(|(_, most)| shape.rows <= most * shape.groups),
            WIDE => None,
            _ => Some(TILES.iter().position(|(tile, _)| tile.name() == forced).ok_or_else(|| {
                let names = TILES.map(|(tile, _)| tile.name()).join(", ");
                Error::argument(VARIABLE, format!("be {names}, {WIDE} or unset"), format!("{forced:?}"))
            })?),
        };
        let Some(index) = index.filter(|_| matches!(shape.product, Product::Forward { .. })) else {
            return Ok(None);
        };
        // The last is for NVFP4 on Hopper alone, whose wide tiles keep up with any larger format.
        let has_last = on_hopper && shape.precision.format() == Some(Format::Nvfp4);
        Ok(match index + 1 == TILES.len() && !has_last {
            true => (!on_hopper).then_some(TILES[index - 1].0),
            false => Some(TILES[index].0),
        })
    }

    fn name(self) -> String {
        format!("{}x{}", self.rows, self.columns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Precision;

    fn rows_of_tile(forced: &str, precision: Precision, rows: usize, on_hopper: bool) -> Option<u32> {
        let shape =
            GemmShape { precision, product: Product::Forward { depth: 64 }, groups: 32, rows, columns: 64 };
        NarrowTile::choose_unless(forced, &shape, on_hopper).unwrap().map(|tile| tile.rows)
    }

    #[test]
    fn the_tile_grows_with_the_average_group() {
        let tiles = |precision, on_hopper| {
            [8, 256, 1024, 4096, 4097].map(|rows| rows_of_tile("", precision, rows, on_hopper))
        };
        assert_eq!(tiles(Precision::Nvfp4, true), [Some(16), Some(32), Some(64), Some(112), None]);
        assert_eq!(tiles(Precision::Bf16, true), [Some(16), Some(32), Some(64), None, None]);
        assert_eq!(tiles(Precision::Nvfp4, false), [Some(16), Some(32), Some(64), Some(64), None]);
    }

    #[test]
    fn a_tile_can_be_forced() {
        assert_eq!(rows_of_tile("32x128", Precision::Mxfp8, 1 << 20, true), Some(32));
        assert_eq!(rows_of_tile("wide", Precision::Mxfp8, 1, true), None);
    }
}
