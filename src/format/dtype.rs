//! The torch dtypes that the ops accept.

use super::float::Float;
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DType {
    Bf16,
    F16,
    F32,
    I32,
    I64,
    U8,
    E2m1Pair,
    E4m3,
    E5m2,
    E8m0,
    Other(String),
}

impl DType {
    pub const KNOWN: [Self; 10] = [
        Self::Bf16,
        Self::F32,
        Self::I32,
        Self::U8,
        Self::E2m1Pair,
        Self::E4m3,
        Self::E8m0,
        Self::F16,
        Self::I64,
        Self::E5m2,
    ];
    pub const WIDE_FLOATS: &[Self] = &[Self::Bf16, Self::F16, Self::F32];
    pub const FLOATS: &[Self] = &[Self::Bf16, Self::F16, Self::F32, Self::E4m3, Self::E5m2];
    pub const FP8: &[Self] = &[Self::E4m3, Self::E5m2];

    /// Converts the dtype that the argument `name` asks for to a [`Float`]. It must be one of `allowed`.
    pub fn float(&self, name: &'static str, allowed: &[Self]) -> Result<Float> {
        match self {
            _ if !allowed.contains(self) => {
                Err(Error::argument(name, format!("be {}", Self::list(allowed)), self.name()))
            }
            Self::Bf16 => Ok(Float::Bf16),
            Self::F16 => Ok(Float::F16),
            Self::E4m3 => Ok(Float::E4m3),
            Self::E5m2 => Ok(Float::E5m2),
            _ => Ok(Float::F32),
        }
    }

    pub fn list(dtypes: &[Self]) -> String {
        dtypes.iter().map(Self::name).collect::<Vec<_>>().join(" or ")
    }

    /// The dtype's name in torch.
    pub fn name(&self) -> &str {
        match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::E2m1Pair => "float4_e2m1fn_x2",
            Self::E4m3 => "float8_e4m3fn",
            Self::E5m2 => "float8_e5m2",
            Self::E8m0 => "float8_e8m0fnu",
            Self::Other(name) => name,
        }
    }
}
