//! Every way that a call can fail.

use std::fmt::Display;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} must have dtype {wanted}, but has {got}")]
    DType { name: &'static str, wanted: String, got: String },
    #[error("{name} must {wanted}, but got {got}")]
    Argument { name: &'static str, wanted: String, got: String },
    /// One sentence, with the cause and the cure.
    #[error("{0}")]
    Unavailable(String),
    #[error("{action} failed: {cause}")]
    System { action: &'static str, cause: String },
    /// The caller's own error, such as torch's when it is out of memory. It goes back unchanged.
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

/// The value that the argument `name` picks by its text.
pub fn choose<T: Copy, const N: usize>(name: &'static str, text: &str, choices: [(&str, T); N]) -> Result<T> {
    choices.iter().find(|(choice, _)| *choice == text).map(|&(_, value)| value).ok_or_else(|| {
        let wanted = choices.map(|(choice, _)| format!("'{choice}'")).join(", ");
        Error::argument(name, format!("be one of {wanted}"), format!("'{text}'"))
    })
}
