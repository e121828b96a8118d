//! Checks conversions to and from MXFP8 with row-major scales, `[M, K / 32]`. A GEMM's operands differ: their
//! scales lie in tiles.

use super::view::{Address, View};
use crate::error::Result;
use crate::format::DType;
use crate::format::float::Float;
use crate::format::mxfp8::BLOCK;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RowsShape {
    pub float: Float,
    pub rows: usize,
    pub width: usize,
}

/// One matrix, both as floating-point `values` and as MXFP8 `codes` with `scales`. A job reads one and writes
/// the other.
#[derive(Clone, Copy, Debug)]
pub struct Mxfp8Rows {
    pub shape: RowsShape,
    pub values: Address,
    pub codes: Address,
    pub scales: Address,
}

impl RowsShape {
    pub fn of_values(values: &View) -> Result<Self> {
        Self::new(values, DType::WIDE_FLOATS, &values.dtype)
    }

    pub fn of_codes(codes: &View, scales: &View, dtype: &DType) -> Result<Self> {
        let shape = Self::new(codes, &[DType::E4m3, DType::U8], dtype)?;
        codes.check_beside(&[scales])?;
        scales.check_dtype(&[DType::E8m0, DType::U8])?;
        scales.check_shape(&shape.scales_shape())?;
        Ok(shape)
    }

    fn new(matrix: &View, dtypes: &[DType], float: &DType) -> Result<Self> {
        let [rows, width] = matrix.dims(dtypes, "[M, K]")?;
        if !width.is_multiple_of(BLOCK) {
            return Err(matrix.wrong_shape(format!("have K a multiple of {BLOCK}, not {width}")));
        }
        Ok(Self { float: float.float("dtype", DType::WIDE_FLOATS)?, rows, width })
    }

    pub fn scales_shape(self) -> [usize; 2] {
        [self.rows, self.width / BLOCK]
    }

    pub fn blocks(self) -> usize {
        self.rows * (self.width / BLOCK)
    }
}
