//! Keeps the thread pools on which the CPU back end runs.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

/// The most pools that are kept. Each calling thread can have its own thread count in torch, so pools of
/// several sizes may be in use at once.
const KEPT_POOLS: usize = 4;

/// The pools of one process, with the newest last.
struct Pools {
    process: u32,
    pools: Mutex<Vec<Arc<ThreadPool>>>,
}

/// Returns a pool of `threads` threads. Rayon's global pool would not do, because it cannot be resized and it
/// hangs in a forked child.
pub fn with_threads(threads: usize) -> Result<Arc<ThreadPool>> {
    let mut pools = process_pools().pools.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(pool) = pools.iter().find(|pool| pool.current_num_threads() == threads) {
        return Ok(pool.clone());
    }
    let pool = ThreadPoolBuilder::new().num_threads(threads).start_handler(|_| reset_float_mode()).build();
    let pool = Arc::new(pool.map_err(|error| Error::system("starting the CPU threads", error))?);
    if pools.len() == KEPT_POOLS {
        pools.remove(0);
    }
    pools.push(pool.clone());
    Ok(pool)
}

/// Returns this process's pools. A forked child must not touch its parent's pools: their threads do not exist
/// in the child, and their lock may have been held during the fork.
fn process_pools() -> &'static Pools {
    static LATEST: AtomicPtr<Pools> = AtomicPtr::new(null_mut());
    let process = std::process::id();
    loop {
        let latest = LATEST.load(Ordering::Acquire);
        // SAFETY: the pointer is null, or comes from a box that is never freed.
        if let Some(pools) = unsafe { latest.as_ref() }.filter(|pools| pools.process == process) {
            return pools;
        }
        let fresh = Box::into_raw(Box::new(Pools { process, pools: Mutex::default() }));
        // If another thread stores its pools first, the next turn of the loop returns those.
        let _ = LATEST.compare_exchange(latest, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// Restores the default floating-point mode. A new thread inherits the mode of the thread that created it,
/// and a mode such as `torch.set_flush_denormal(True)` would change the quantized bytes.
fn reset_float_mode() {
    unsafe extern "C" {
        fn fesetenv(environment: *const c_void) -> c_int;
    }
    // SAFETY: glibc and musl define FE_DFL_ENV as -1. It is the mode that Rust assumes.
    unsafe { fesetenv(without_provenance(usize::MAX)) };
}
