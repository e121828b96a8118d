//! Global memory. It is the host's heap, so host code can copy to and from it by address.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Range;
use std::{alloc, ptr, slice};

use crate::Result;

/// The alignment that CUDA's allocator guarantees.
const ALIGNMENT: usize = 256;

thread_local! {
    /// Maps the start address of each of this host thread's allocations to its end.
    static ALLOCATIONS: RefCell<BTreeMap<usize, usize>> = const { RefCell::new(BTreeMap::new()) };
}

/// Memory that the kernels launched by this host thread may touch. It starts with every bit set, which is NaN
/// in most formats.
pub struct Allocation {
    address: usize,
    layout: alloc::Layout,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Allocation {
    pub fn new(bytes: usize) -> Self {
        // The spare room keeps a short overrun from landing in another allocation.
        let layout = alloc::Layout::from_size_align(bytes + ALIGNMENT, ALIGNMENT).expect("a size that fits");
        // SAFETY: the size is not zero.
        let pointer = unsafe { alloc::alloc(layout) };
        assert!(!pointer.is_null(), "out of memory");
        // SAFETY: the memory is new, and at least this large.
        unsafe { pointer.write_bytes(0xFF, bytes) };
        let address = pointer.expose_provenance();
        ALLOCATIONS.with_borrow_mut(|all| all.insert(address, address + bytes));
        Self { address, layout, stays_on_its_thread: PhantomData }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let bytes = self.layout.size() - ALIGNMENT;
        Global::default().bytes(self.address, bytes).expect("its own bytes").to_vec()
    }

    /// A copy of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        let new = Self::new(bytes.len());
        Global::default().bytes(new.address, bytes.len()).expect("its own bytes").copy_from_slice(bytes);
        new
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        ALLOCATIONS.with_borrow_mut(|all| all.remove(&self.address));
        // SAFETY: `new` allocated this, with this layout.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(self.address), self.layout) }
    }
}

/// Gives a kernel checked access to this host thread's allocations. A `Global` lives no longer than a launch,
/// during which no allocation is freed.
#[derive(Default)]
pub(crate) struct Global {
    /// The allocation that was touched last.
    recent: Range<usize>,
}

impl Global {
    pub fn bytes(&mut self, address: usize, count: usize) -> Result<&mut [u8]> {
        if !self.recent.contains(&address) {
            let below = ALLOCATIONS.with_borrow(|all| all.range(..=address).next_back().map(|(&a, &b)| a..b));
            self.recent = below.unwrap_or_default();
        }
        let Range { start, end } = self.recent;
        if end == 0 || address.saturating_add(count) > end {
            return Err(format!(
                "{count} bytes at {address:#x} are out of bounds in global memory, {} bytes after the start of an \
                 allocation of {}",
                address - start,
                end - start
            ));
        }
        // SAFETY: the bytes lie in a live allocation of this thread. `Allocation` lends no reference to them.
        Ok(unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), count) })
    }
}
