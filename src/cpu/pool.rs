//! The worker threads.

use std::sync::{Arc, Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

/// A pool of `threads` threads. Rayon's global one cannot be resized, and hangs in a forked child.
pub fn with_threads(threads: usize) -> Result<Arc<ThreadPool>> {
    static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);
    let process = std::process::id();
    let mut current = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    match current.take() {
        Some((owner, pool)) if owner != process => std::mem::forget(pool),
        Some((_, pool)) if pool.current_num_threads() == threads => {
            return Ok(current.insert((process, pool)).1.clone());
        }
        _ => {}
    }
    let pool = ThreadPoolBuilder::new().num_threads(threads).build();
    let pool = Arc::new(pool.map_err(|error| Error::system("starting the CPU threads", error))?);
    Ok(current.insert((process, pool)).1.clone())
}
