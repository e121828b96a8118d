//! Serves a layer's small temporaries from one allocation, to save host time in rollouts. Torch's allocator
//! takes about 2 µs a call, and an NVFP4 layer has ten temporaries.

use std::cell::RefCell;
use std::sync::LazyLock;

use super::Host;
use crate::error::Result;
use crate::problem::Address;

/// The largest allocation that torch serves from its pool of small blocks.
const BLOCK_BYTES: usize = 1 << 20;
/// Pieces are aligned as torch aligns its own allocations.
const PIECE_ALIGNMENT: usize = 512;

/// The pool is off when torch's caching allocator is off. That setting is used under compute-sanitizer, which
/// detects an overrun only at the end of an allocation, and so would miss one from a piece into the next.
static IS_OFF: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("PYTORCH_NO_CUDA_MEMORY_CACHING").is_some_and(|value| value != "0"));

/// A bump allocator, which cuts pieces from blocks of the host's memory. No piece is handed out twice. A
/// block is freed once the pool has let go of it and all of its pieces are dropped.
pub struct Pool<'a, H: Host> {
    host: &'a H,
    block: RefCell<Option<Block<H::Memory>>>,
}

struct Block<Memory> {
    memory: Memory,
    start: Address,
    used: usize,
}

impl<'a, H: Host> Pool<'a, H> {
    pub fn new(host: &'a H) -> Self {
        Self { host, block: RefCell::new(None) }
    }
}

impl<H: Host> Host for Pool<'_, H> {
    type Memory = H::Memory;

    fn allocate(&self, bytes: usize) -> Result<(H::Memory, Address)> {
        if bytes > BLOCK_BYTES / 2 || *IS_OFF {
            return self.host.allocate(bytes);
        }
        let bytes = bytes.next_multiple_of(PIECE_ALIGNMENT);
        let block = match self.block.take() {
            Some(block) if block.used + bytes <= BLOCK_BYTES => block,
            _ => self.host.allocate(BLOCK_BYTES).map(|(memory, start)| Block { memory, start, used: 0 })?,
        };
        let piece = (block.memory.clone(), Address(block.start.0 + block.used));
        self.block.replace(Some(Block { used: block.used + bytes, ..block }));
        Ok(piece)
    }

    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.host.unlocked(work)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ops::Range;

    use super::*;

    /// A host that counts its allocations. Each handle is the range of addresses that was allocated.
    #[derive(Default)]
    struct Counting(Cell<usize>);

    impl Host for Counting {
        type Memory = Range<usize>;

        fn allocate(&self, bytes: usize) -> Result<(Range<usize>, Address)> {
            self.0.set(self.0.get() + 1);
            let start = self.0.get() << 32;
            Ok((start..start + bytes, Address(start)))
        }

        fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
            work()
        }
    }

    #[test]
    fn pieces_are_aligned_and_apart_and_lie_in_the_memory_that_they_hold() {
        let (host, half) = (Counting::default(), BLOCK_BYTES / 2);
        let pool = Pool::new(&host);
        let mut pieces = [1, 513, half + 1, half, half, half, 1].map(|bytes| {
            let (memory, Address(start)) = pool.allocate(bytes).unwrap();
            assert!(start % PIECE_ALIGNMENT == 0 && memory.start <= start && start + bytes <= memory.end);
            (start, start + bytes)
        });
        pieces.sort();
        assert!(pieces.windows(2).all(|pair| pair[0].1 <= pair[1].0));
        assert_eq!(host.0.get(), 4);
    }
}
