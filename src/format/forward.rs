//! Reads the part of a recipe that concerns the forward product, for the ops that quantize their own
//! operands.

use std::str::FromStr;

use serde::Deserialize;

use super::{Format, nvfp4};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct ForwardRecipe {
    /// The format that the activations are quantized to.
    pub rows: Format,
    pub weights: Format,
    /// Keeps the GEMMs off Hopper's FP8 tensor cores, whose sums are not exact.
    pub exact: bool,
    /// How activations are quantized if their format is NVFP4.
    pub quantizer: nvfp4::Recipe,
    pub weight_quantizer: nvfp4::Recipe,
}

/// Python passes its whole `Recipe` as JSON. This struct names only the fields that Rust uses.
#[derive(Deserialize)]
struct Fields<'a> {
    activation_format: &'a str,
    weight_format: &'a str,
    exact: bool,
    scale_search: bool,
    arithmetic: &'a str,
    #[serde(borrow)]
    four_over_six: FourOverSix<'a>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum FourOverSix<'a> {
    Flag(bool),
    Settings { bound: i64, error: &'a str },
}

impl FromStr for ForwardRecipe {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        let fields: Fields = serde_json::from_str(json).map_err(|error| {
            Error::argument("recipe", "be the JSON of a Recipe", format!("'{json}' ({error})"))
        })?;
        let (four_over_six, bound, error) = match fields.four_over_six {
            FourOverSix::Flag(flag) => (flag, 448, "mae"),
            FourOverSix::Settings { bound, error } => (true, bound, error),
        };
        let quantizer = nvfp4::Recipe::new(four_over_six, fields.arithmetic, bound, error)?;
        let rows = Format::from_tag("recipe", fields.activation_format)?;
        let weights = Format::from_tag("recipe", fields.weight_format)?;
        let rounds = weights.multiplying(rows) == Format::RoundedNvfp4;
        Ok(Self {
            rows,
            weights,
            exact: fields.exact,
            quantizer,
            weight_quantizer: quantizer.for_weights(fields.scale_search, rounds),
        })
    }
}
