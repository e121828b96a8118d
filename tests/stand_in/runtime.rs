//! Stands in for CUDA's runtime. A launch runs its kernel to the end, in the interpreter.
//!
//! This must define each function of the runtime that csrc/ and CUTLASS call. If one is missing, the linker
//! pulls in the real runtime, and then reports every function here as a duplicate. Each function trusts its
//! pointers as far as CUDA's own does.
#![allow(non_snake_case)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::dangling_mut;
use std::slice;
use std::sync::Mutex;

use prime_kernels::format::reciprocal;
use ptx_interpreter::TensorMap;

use crate::cards::Card;
use crate::driver::{INVALID_VALUE, answer, context_device, encode_tiled};
use crate::{exported, ptx};

#[derive(Debug)]
pub struct Launch {
    pub kernel: String,
    pub blocks: u32,
    pub cluster: u32,
    pub shared_bytes: usize,
    /// For CUTLASS's kernels, the second word of A's and of B's tensor map. The stand-in's encoder sets every
    /// bit of that word, so a test can see which bit the host code cleared.
    pub maps: Vec<u64>,
}

impl Launch {
    pub fn is_cutlass(&self) -> bool {
        self.kernel.contains("GroupedGemm")
    }
}

const LAUNCH_FAILED: i32 = 719;

/// The name of each kernel, by the address of its stub on the host.
static KERNELS: Mutex<BTreeMap<usize, String>> = Mutex::new(BTreeMap::new());

thread_local! {
    static LAUNCHES: RefCell<Vec<Launch>> = const { RefCell::new(Vec::new()) };
    /// What the interpreter said of the last launch that failed.
    static FAILURE: RefCell<CString> = RefCell::default();
    /// The grid, the block and the shared memory between `<<<` and `>>>`.
    static CONFIGURATION: Cell<(Extents, Extents, usize)> = Cell::default();
    /// The interpreter's seed for the next launch. Each launch adds one to it.
    static SEED: Cell<u64> = Cell::new(std::env::var("PRIME_KERNELS_SEED").map_or(0, |text| text.parse().unwrap()));
}

pub fn take_launches() -> Vec<Launch> {
    LAUNCHES.take()
}

pub fn last_launch_is(wanted: impl Fn(&Launch) -> bool) -> bool {
    LAUNCHES.with_borrow(|launches| launches.last().is_some_and(wanted))
}

/// Whether the last GEMM took weights that a pass had just decoded. The launch between them writes CUTLASS's
/// arguments.
pub fn last_gemm_follows_a_decode() -> bool {
    LAUNCHES
        .with_borrow(|launches| matches!(&launches[..], [.., pass, _, _] if pass.kernel.contains("decode_")))
}

pub fn last_failure() -> String {
    FAILURE.with_borrow(|message| message.to_string_lossy().into())
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Extents([u32; 3]);

#[repr(C)]
struct LaunchConfig {
    grid: Extents,
    block: Extents,
    shared_bytes: usize,
    stream: usize,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    extents: Extents,
    rest_of_value: [u32; 13],
}

/// Records a launch, and interprets it if the card runs kernels. `arguments` has the address of each of the
/// kernel's parameters.
unsafe fn launch(
    stub: usize,
    [Extents(grid), Extents(block), Extents(cluster)]: [Extents; 3],
    shared_bytes: usize,
    arguments: *const *const u8,
) -> i32 {
    let (card, name) = (Card::current(), KERNELS.lock().unwrap()[&stub].clone());
    if grid.contains(&0) || (0..3).any(|axis| !grid[axis].is_multiple_of(cluster[axis])) {
        return INVALID_VALUE;
    }
    let [blocks, cluster_blocks] = [grid, cluster].map(|extents| extents.iter().product());
    let mut record =
        Launch { kernel: name.clone(), blocks, cluster: cluster_blocks, shared_bytes, maps: Vec::new() };
    if record.is_cutlass() {
        // The maps are read at fixed offsets. A search for their first word would not do, because the padding
        // around them is not initialized and may hold pieces of old maps.
        // SAFETY: CUTLASS's one parameter holds A's map at word 16 and B's at word 48.
        let maps = [16, 48]
            .map(|word| unsafe { arguments.read().cast::<u64>().add(word).cast::<[u64; 2]>().read() });
        let mark = TensorMap::default().to_words()[0];
        record.maps = maps.iter().filter(|words| words[0] == mark).map(|words| words[1]).collect();
    }
    LAUNCHES.with_borrow_mut(|launches| launches.push(record));
    if !card.runs_kernels() {
        return 0;
    }
    let outcome = ptx::kernel(card, &name).and_then(|kernel| {
        let mut parameters = Vec::new();
        for (index, place) in kernel.parameters.iter().enumerate() {
            parameters.resize(place.start, 0);
            // SAFETY: the host code and the PTX were compiled from one signature.
            parameters.extend(unsafe { slice::from_raw_parts(arguments.add(index).read(), place.len()) });
        }
        let launch = ptx_interpreter::Launch {
            grid,
            cluster,
            block,
            dynamic_shared_bytes: shared_bytes,
            parameters,
            seed: SEED.replace(SEED.get() + 1),
            // This is Hopper's approximate reciprocal, which the CPU's quantizers also use. Blackwell's has
            // not been measured.
            reciprocal: Some(reciprocal::approximate),
        };
        match kernel.shared_bytes(&launch) {
            bytes if bytes > card.shared_bytes() => {
                Err(format!("{name} takes {bytes} bytes of shared memory"))
            }
            _ => kernel.run(&launch),
        }
    });
    outcome.map_err(|message| FAILURE.set(CString::new(message).unwrap())).map_or(LAUNCH_FAILED, |()| 0)
}

exported! {
    fn cudaLaunchKernelExC(config: &LaunchConfig, stub: usize, arguments: *const *const u8) -> i32 {
        const CLUSTER_DIMENSION: u32 = 4;
        // SAFETY: the caller gives the array with its length, and the kernel's arguments.
        unsafe {
            let mut attributes = (0..config.attribute_count as usize).map(|index| &*config.attributes.add(index));
            let cluster = attributes.find(|own| own.id == CLUSTER_DIMENSION).map_or(Extents([1; 3]), |own| own.extents);
            launch(stub, [config.grid, config.block, cluster], config.shared_bytes, arguments)
        }
    }

    // nvcc turns a launch with `<<<` and `>>>` into calls of the next four functions.
    fn __cudaPushCallConfiguration(grid: Extents, block: Extents, shared_bytes: usize) -> i32 {
        CONFIGURATION.set((grid, block, shared_bytes));
        0
    }
    fn __cudaPopCallConfiguration(grid: &mut Extents, block: &mut Extents, shared_bytes: &mut usize) -> i32 {
        (*grid, *block, *shared_bytes) = CONFIGURATION.get();
        0
    }
    fn __cudaGetKernel(kernel: &mut usize, stub: usize) -> i32 { answer(kernel, stub) }
    fn __cudaLaunchKernel(
        stub: usize, grid: Extents, block: Extents, arguments: *const *const u8, shared_bytes: usize
    ) -> i32 {
        // SAFETY: the caller gives the kernel's arguments.
        unsafe { launch(stub, [grid, block, Extents([1; 3])], shared_bytes, arguments) }
    }

    fn __cudaRegisterFatBinary() -> *mut usize { dangling_mut() }
    fn __cudaRegisterFatBinaryEnd() -> () {}
    fn __cudaUnregisterFatBinary() -> () {}
    fn __cudaRegisterVar() -> () {}
    fn __cudaRegisterFunction(_binary: usize, stub: usize, name: *const c_char) -> () {
        // SAFETY: nvcc passes a C string.
        let name = unsafe { CStr::from_ptr(name) };
        KERNELS.lock().unwrap().insert(stub, name.to_string_lossy().into());
    }

    fn cudaDeviceGetAttribute(value: &mut u32, attribute: u32) -> i32 {
        const MULTIPROCESSOR_COUNT: u32 = 16;
        if attribute == MULTIPROCESSOR_COUNT { answer(value, Card::current().multiprocessors) } else { INVALID_VALUE }
    }
    fn cudaFuncGetAttributes(attributes: &mut [u32; 9]) -> i32 {
        const PTX_VERSION: usize = 8;
        answer(&mut attributes[PTX_VERSION], 10 * Card::current().major)
    }
    fn cudaFuncSetAttribute() -> i32 { 0 }
    fn cudaMemsetAsync(target: *mut u8, value: u8, bytes: usize) -> i32 {
        // SAFETY: the caller gives the target with its size. The GPU's memory is the heap.
        unsafe { target.write_bytes(value, bytes) };
        0
    }
    fn cudaGetDevice(ordinal: &mut i32) -> i32 { context_device(ordinal) }
    fn cudaGetLastError() -> i32 { 0 }
    fn cudaGetErrorString(status: i32) -> *const c_char {
        if status == LAUNCH_FAILED { FAILURE.with_borrow(|own| own.as_ptr()) } else { c"from the stand-in".as_ptr() }
    }
    fn cudaGetDriverEntryPointByVersion(
        _name: usize, function: &mut *const c_void, _version: u32, _flags: u64, status: &mut i32
    ) -> i32 {
        *status = 0;
        answer(function, encode_tiled as *const c_void)
    }
}
