//! A recipe's forward product, from the tag that Python's `Recipe` gives it.

use std::str::FromStr;

use super::{Format, nvfp4};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct ForwardRecipe {
    /// What the activations are quantized to.
    pub rows: Format,
    pub weights: Format,
    pub exact: bool,
    /// Of the activations.
    pub quantizer: nvfp4::Recipe,
}

impl FromStr for ForwardRecipe {
    type Err = Error;

    fn from_str(tag: &str) -> Result<Self> {
        let wrong = || Error::argument("recipe", "be the tag of a Recipe", format!("'{tag}'"));
        let words: Vec<_> = tag.split(' ').collect();
        let [rows, weights, exact, four_over_six, arithmetic, bound, error] = words[..] else {
            return Err(wrong());
        };
        let flag = |word: &str| word.parse().map_err(|_| wrong());
        let bound = bound.parse().map_err(|_| wrong())?;
        Ok(Self {
            rows: Format::from_tag("recipe", rows)?,
            weights: Format::from_tag("recipe", weights)?,
            exact: flag(exact)?,
            quantizer: nvfp4::Recipe::new(flag(four_over_six)?, arithmetic, bound, error)?,
        })
    }
}
