//! Stands in for CUDA's runtime and driver. Launches are only recorded, and every result reads as zero.
//!
//! This must define each function of the runtime that csrc/ calls. Otherwise the linker takes in the real one, and
//! reports all the others as duplicates. Each function trusts its pointers as far as CUDA's own does.
#![allow(non_snake_case)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{dangling_mut, null, without_provenance};
use std::slice;
use std::sync::Mutex;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Encode,
    /// The tiles of 128 rows round another way.
    LastBit,
    /// CUTLASS's kernel touches a bad address.
    Sticky,
    /// Memory reads back as it was written, so a quantizer leaves no codes.
    Codes,
}

pub struct Card {
    pub major: u32,
    pub multiprocessors: u32,
    pub fault: Option<Fault>,
}

const fn card(major: u32, multiprocessors: u32, fault: Option<Fault>) -> Card {
    Card { major, multiprocessors, fault }
}

/// A verdict lasts as long as the process, so each test has cards of its own.
pub const CARDS: [Card; 9] = [
    card(11, 14, None),
    card(11, 20, None),
    card(10, 35, None),
    card(10, 148, None),
    card(10, 160, None),
    card(10, 18, Some(Fault::Encode)),
    card(10, 18, Some(Fault::LastBit)),
    card(10, 18, Some(Fault::Sticky)),
    card(10, 18, Some(Fault::Codes)),
];

#[derive(Debug)]
pub struct Launch {
    pub kernel: String,
    pub blocks: u32,
    pub cluster: u32,
    pub shared_bytes: usize,
    /// The second word of each tensor map among the first parameters. An encode sets all of its bits.
    pub maps: Vec<u64>,
}

impl Launch {
    pub fn is_cutlass(&self) -> bool {
        self.kernel.contains("GroupedGemm")
    }
}

const INVALID_VALUE: i32 = 1;
const ILLEGAL_ADDRESS: i32 = 700;
const MAP_MARK: u64 = 0x7e45_0a3a_9e1d_c0de;

static KERNELS: Mutex<BTreeMap<usize, String>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The current card's ordinal plus one, or zero.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
    static LAUNCHES: RefCell<Vec<Launch>> = const { RefCell::new(Vec::new()) };
}

pub fn take_launches() -> Vec<Launch> {
    LAUNCHES.take()
}

fn has(fault: Fault) -> bool {
    CARDS[CONTEXT.get() - 1].fault == Some(fault)
}

fn last_launch_is(wanted: impl Fn(&Launch) -> bool) -> bool {
    LAUNCHES.with_borrow(|launches| launches.last().is_some_and(wanted))
}

fn answer<T>(place: &mut T, value: T) -> i32 {
    *place = value;
    0
}

macro_rules! exported {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {
        $(#[unsafe(no_mangle)] unsafe extern "C" fn $name($($parameters)*) -> $result $body)*
    };
}

#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: usize,
    stream: usize,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaLaunchKernelExC(
    config: &LaunchConfig,
    kernel: usize,
    arguments: &*const u64,
) -> i32 {
    const CLUSTER_DIMENSION: u32 = 4;
    // SAFETY: the caller gives the array with its length.
    let attributes = unsafe { slice::from_raw_parts(config.attributes, config.attribute_count as usize) };
    let mut launch = Launch {
        kernel: KERNELS.lock().unwrap()[&kernel].clone(),
        blocks: config.grid.iter().product(),
        cluster: attributes.iter().find(|own| own.id == CLUSTER_DIMENSION).map_or(1, |own| own.value[0]),
        shared_bytes: config.shared_bytes,
        maps: Vec::new(),
    };
    if launch.is_cutlass() {
        // SAFETY: CUTLASS's one parameter holds five maps or more, of 16 words each.
        let words = unsafe { slice::from_raw_parts(*arguments, 5 * 16) };
        launch.maps = words.windows(2).filter(|pair| pair[0] == MAP_MARK).map(|pair| pair[1]).collect();
    }
    if launch.blocks == 0 || !config.grid[0].is_multiple_of(launch.cluster) {
        return INVALID_VALUE;
    }
    LAUNCHES.with_borrow_mut(|launches| launches.push(launch));
    0
}

/// Checks the limits that the driver's manual gives.
unsafe extern "C" fn encode_tiled(
    map: &mut [u64; 16],
    _type: i32,
    rank: u32,
    address: usize,
    extents: *const u64,
    strides: *const u64,
    box_extents: *const u32,
) -> i32 {
    let rank = rank as usize;
    // SAFETY: each array has an entry for each dimension, but the first has no stride.
    let is_valid = unsafe {
        slice::from_raw_parts(extents, rank).iter().all(|extent| (1..=1 << 32).contains(extent))
            && slice::from_raw_parts(strides, rank - 1)
                .iter()
                .all(|&stride| stride % 16 == 0 && stride < 1 << 40)
            && slice::from_raw_parts(box_extents, rank).iter().all(|extent| (1..=256).contains(extent))
    };
    if !is_valid || rank > 5 || !address.is_multiple_of(16) || has(Fault::Encode) {
        return INVALID_VALUE;
    }
    map[..2].copy_from_slice(&[MAP_MARK, u64::MAX]);
    0
}

exported! {
    fn __cudaRegisterFatBinary() -> *mut usize { dangling_mut() }
    fn __cudaRegisterFatBinaryEnd() -> () {}
    fn __cudaUnregisterFatBinary() -> () {}
    fn __cudaRegisterVar() -> () {}
    fn __cudaRegisterFunction(_binary: usize, kernel: usize, name: *const c_char) -> () {
        // SAFETY: nvcc passes a C string.
        let name = unsafe { CStr::from_ptr(name) };
        KERNELS.lock().unwrap().insert(kernel, name.to_string_lossy().into());
    }
    // nvcc's own launch stubs, which nothing calls, name these three.
    fn __cudaGetKernel() -> i32 { INVALID_VALUE }
    fn __cudaLaunchKernel() -> i32 { INVALID_VALUE }
    fn __cudaPopCallConfiguration() -> i32 { INVALID_VALUE }
    // CUTLASS would ask this if it were given no count of multiprocessors.
    fn cudaDeviceGetAttribute() -> i32 { INVALID_VALUE }
    fn cudaFuncGetAttributes() -> i32 { 0 }
    fn cudaFuncSetAttribute() -> i32 { 0 }
    fn cudaMemsetAsync() -> i32 { 0 }
    fn cudaGetDevice(ordinal: &mut i32) -> i32 { context_device(ordinal) }
    fn cudaGetErrorString() -> *const c_char { c"from the stand-in".as_ptr() }
    fn cudaGetDriverEntryPointByVersion(
        _name: usize, function: &mut *const c_void, _version: u32, _flags: u64, status: &mut i32
    ) -> i32 {
        *status = 0;
        answer(function, encode_tiled as *const c_void)
    }

    // cudarc finds the driver through these.
    fn dlopen() -> *const c_void { without_provenance(1) }
    fn dlclose() -> i32 { 0 }
    fn dlsym(_library: usize, name: *const c_char) -> *const c_void {
        // SAFETY: the caller passes a C string.
        driver_function(unsafe { CStr::from_ptr(name) }.to_bytes())
    }
}

extern "C" fn context_device(ordinal: &mut i32) -> i32 {
    answer(ordinal, CONTEXT.get() as i32 - 1)
}

fn driver_function(name: &[u8]) -> *const c_void {
    macro_rules! function {
        (|$($parameter:ident: $type:ty),*| $body:expr) => {{
            unsafe extern "C" fn function($($parameter: $type),*) -> i32 { $body }
            function as *const c_void
        }};
    }
    match name {
        b"cuInit" => function!(|_flags: u32| 0),
        b"cuDriverGetVersion" => function!(|version: &mut i32| answer(version, 13000)),
        b"cuDeviceGetCount" => function!(|count: &mut i32| answer(count, CARDS.len() as i32)),
        b"cuDeviceGet" => function!(|device: &mut i32, ordinal: i32| answer(device, ordinal)),
        b"cuDeviceGetAttribute" => function!(|value: &mut u32, attribute: u32, ordinal: u32| {
            let card = &CARDS[ordinal as usize];
            match attribute {
                16 => answer(value, card.multiprocessors),
                75 => answer(value, card.major),
                76 => answer(value, 0),
                81 => answer(value, 228 << 10),
                _ => INVALID_VALUE,
            }
        }),
        b"cuDevicePrimaryCtxRetain" => {
            function!(|context: &mut usize, ordinal: u32| answer(context, ordinal as usize + 1))
        }
        b"cuCtxGetCurrent" => function!(|context: &mut usize| answer(context, CONTEXT.get())),
        b"cuCtxGetDevice" => context_device as *const c_void,
        b"cuCtxPushCurrent_v2" => function!(|context: usize| i32::from(CONTEXT.replace(context) != 0)),
        b"cuCtxPopCurrent_v2" => function!(|context: &mut usize| answer(context, CONTEXT.take())),
        b"cuStreamIsCapturing" => function!(|_stream: usize, status: &mut i32| answer(status, 0)),
        b"cuStreamSynchronize" => function!(|_stream: usize| {
            if has(Fault::Sticky) && last_launch_is(Launch::is_cutlass) { ILLEGAL_ADDRESS } else { 0 }
        }),
        b"cuMemcpyHtoDAsync_v2" => function!(|target: *mut u8, source: *const u8, bytes: usize| {
            // SAFETY: the caller gives both sides with their size. The GPU's memory is the heap.
            unsafe { target.copy_from(source, bytes) };
            0
        }),
        b"cuMemcpyDtoHAsync_v2" => function!(|target: *mut u8, source: *const u8, bytes: usize| {
            let is_off = has(Fault::LastBit) && last_launch_is(|launch| launch.kernel.contains("ELi128E"));
            // SAFETY: as above.
            unsafe {
                if has(Fault::Codes) {
                    target.copy_from(source, bytes)
                } else {
                    target.write_bytes(is_off.into(), bytes)
                }
            }
            0
        }),
        _ => null(),
    }
}
