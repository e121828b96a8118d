use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

/// Torch's thread count belongs to the calling thread, so several can be in use at once.
const KEPT_POOLS: usize = 4;

/// One process's pools, the newest last.
struct Pools {
    process: u32,
    pools: Mutex<Vec<Arc<ThreadPool>>>,
}

/// A pool of `threads` threads. Rayon's global one cannot be resized, and hangs in a forked child.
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

/// A forked child must not touch its parent's: their threads are gone, and one may have held the lock.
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
        // Where another thread wins, its pools serve as well.
        let _ = LATEST.compare_exchange(latest, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// A thread inherits its creator's mode, such as `torch.set_flush_denormal`'s, and that would change bytes.
fn reset_float_mode() {
    unsafe extern "C" {
        fn fesetenv(environment: *const c_void) -> c_int;
    }
    // SAFETY: glibc and musl define FE_DFL_ENV as -1. It is the mode that Rust assumes.
    unsafe { fesetenv(without_provenance(usize::MAX)) };
}
