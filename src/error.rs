//! The crate's one error type. `python/mod.rs` turns each variant into a Python exception.

use std::fmt::Display;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// An argument has the wrong dtype. Python sees a `TypeError`.
    #[error("{name} must have dtype {wanted}, but has {got}")]
    DType { name: &'static str, wanted: String, got: String },
    /// An argument has a wrong shape, device or value. `wanted` is a verb phrase that follows "must", such as
    /// "be at least 1". Python sees a `ValueError`.
    #[error("{name} must {wanted}, but got {got}")]
    Argument { name: &'static str, wanted: String, got: String },
    /// This build cannot run the call on this machine. The message gives both the cause and the remedy.
    #[error("{0}")]
    Unavailable(String),
    /// A step that does not depend on the arguments failed, such as a call to the CUDA driver.
    #[error("{action} failed: {cause}")]
    System { action: &'static str, cause: String },
    /// An error that the caller's own code raised, such as torch's when it is out of memory. The caller gets
    /// the error back unchanged.
    #[error(transparent)]
    Host(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub fn argument(name: &'static str, wanted: impl Display, got: impl Display) -> Self {
        Self::Argument { name, wanted: wanted.to_string(), got: got.to_string() }
    }

    pub fn system(action: &'static str, cause: impl Display) -> Self {
        Self::System { action, cause: cause.to_string() }
    }
}

/// Looks `text` up among `choices`. If it is not there, the error names the argument `name` and lists the
/// choices.
pub fn choose<T: Copy, const N: usize>(name: &'static str, text: &str, choices: [(&str, T); N]) -> Result<T> {
    choices.iter().find(|(choice, _)| *choice == text).map(|&(_, value)| value).ok_or_else(|| {
        let wanted = choices.map(|(choice, _)| format!("'{choice}'")).join(", ");
        Error::argument(name, format!("be one of {wanted}"), format!("'{text}'"))
    })
}
