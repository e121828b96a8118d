//! Stands in for CUDA's driver. The GPU's memory is the heap.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, without_provenance};
use std::slice;

use ptx_interpreter::TensorMap;

use crate::cards::{Behavior, CARDS, CONTEXT, Card};
use crate::exported;
use crate::runtime::{Launch, last_gemm_follows_a_decode, last_launch_is};

pub const INVALID_VALUE: i32 = 1;
const ILLEGAL_ADDRESS: i32 = 700;

pub fn answer<T>(place: &mut T, value: T) -> i32 {
    *place = value;
    0
}

fn card_does(behavior: Behavior) -> bool {
    Card::current().behavior == behavior
}

/// Stands in for `cuTensorMapEncodeTiled`.
#[allow(clippy::too_many_arguments)]
pub unsafe extern "C" fn encode_tiled(
    words: &mut [u64; 16],
    data_type: u32,
    rank: u32,
    address: u64,
    extents: *const u64,
    strides: *const u64,
    box_extents: *const u32,
    element_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    _promotion: u32,
    fills_with_nan: u32,
) -> i32 {
    // The bits of an element, indexed by `CUtensorMapDataType`. The last two types pack two E2M1 codes in a
    // byte, and the very last has gaps in shared memory.
    const ELEMENT_BITS: [u64; 15] = [8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4];
    let has_gaps = data_type as usize == ELEMENT_BITS.len() - 1;
    let rank = rank as usize;
    let Some(&element_bits) = ELEMENT_BITS.get(data_type as usize) else { return INVALID_VALUE };
    if !(1..=5).contains(&rank) || interleave != 0 || swizzle > 3 || fills_with_nan != 0 {
        return INVALID_VALUE;
    }
    let mut map = TensorMap {
        address,
        rank,
        element_bits,
        has_gaps,
        swizzle_bytes: 16 << swizzle,
        ..TensorMap::default()
    };
    // SAFETY: each array has an entry for each dimension, but the first has no stride.
    let is_dense = unsafe {
        map.extents[..rank].copy_from_slice(slice::from_raw_parts(extents, rank));
        map.strides[..rank - 1].copy_from_slice(slice::from_raw_parts(strides, rank - 1));
        (0..rank).for_each(|axis| map.box_extents[axis] = box_extents.add(axis).read().into());
        slice::from_raw_parts(element_strides, rank).iter().all(|&stride| stride == 1)
    };
    if !is_dense || map.check().is_err() || card_does(Behavior::RefusesTensorMaps) {
        return INVALID_VALUE;
    }
    answer(words, map.to_words())
}

// cudarc loads the driver through these three functions, so replacing them hands it the stand-in.
exported! {
    fn dlopen() -> *const c_void { without_provenance(1) }
    fn dlclose() -> i32 { 0 }
    fn dlsym(_library: usize, name: *const c_char) -> *const c_void {
        // SAFETY: the caller passes a C string.
        driver_function(unsafe { CStr::from_ptr(name) }.to_bytes())
    }
}

pub extern "C" fn context_device(ordinal: &mut i32) -> i32 {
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
                81 => answer(value, card.shared_bytes() as u32),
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
            if card_does(Behavior::LosesContext) && last_launch_is(Launch::is_cutlass) {
                ILLEGAL_ADDRESS
            } else {
                0
            }
        }),
        b"cuMemcpyHtoDAsync_v2" | b"cuMemcpyDtoDAsync_v2" => {
            function!(|target: *mut u8, source: *const u8, bytes: usize| {
                // SAFETY: the caller gives both sides with their size. The GPU's memory is the heap.
                unsafe { target.copy_from(source, bytes) };
                0
            })
        }
        b"cuMemcpyDtoHAsync_v2" => function!(|target: *mut u8, source: *const u8, bytes: usize| {
            let is_off = last_launch_is(|launch| match Card::current().behavior {
                Behavior::ChangesLastBit => launch.is_cutlass() && launch.kernel.contains("ELi128E"),
                Behavior::RoundsBf16Differently => launch.is_cutlass() && last_gemm_follows_a_decode(),
                _ => false,
            });
            // SAFETY: as above.
            unsafe {
                if Card::current().runs_kernels() || card_does(Behavior::LeavesNoCodes) {
                    target.copy_from(source, bytes)
                } else {
                    target.write_bytes(is_off.into(), bytes)
                }
            }
            0
        }),
        b"cuTensorMapEncodeTiled" => encode_tiled as *const c_void,
        _ => null(),
    }
}
