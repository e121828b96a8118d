//! Runs PTX on the CPU, so that tests can execute kernels for GPUs that we do not have.
//!
//! What an instruction does comes from NVIDIA's PTX manual and from CUTLASS's headers, never from our
//! kernels. This crate knows nothing of our kernels. docs/interpreter.md says what it models, and what it
//! cannot see.
//!
//! | step | modules |
//! |---|---|
//! | read a file | `module` finds a kernel's statements, which `syntax` parses |
//! | decode a kernel | `kernel` makes a closure of each statement, through `decoder`, `symbols` and `instructions` |
//! | run it | `launch` interleaves the warps of a cluster, and `warp` the lanes of a warp |
//! | hold the state | `machine`, with `global`, `mbarrier`, `tensor_map` and `tensor_memory` |

mod decoder;
mod global;
mod instructions;
mod kernel;
mod launch;
mod machine;
mod matrix_descriptor;
mod mbarrier;
mod module;
mod symbols;
mod syntax;
mod tensor_core;
mod tensor_map;
mod tensor_memory;
mod types;
mod warp;

pub use global::Allocation;
pub use kernel::Kernel;
pub use launch::Launch;
pub use module::Module;
pub use tensor_map::TensorMap;

/// An error is a message. An error in a running kernel names the kernel and, where there is one, the line of
/// PTX.
pub type Result<T> = std::result::Result<T, String>;

/// Returns an error with this message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}
use ensure;
